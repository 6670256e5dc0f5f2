"""A stand-in for NXP's SDK, with the calls and the file layout that ExecuTorch's back end uses.

It compiles nothing: its "weights" are the TFLite file that it was given. NEUTRON_DOUBLE, in the
environment, makes it behave in other ways.
"""
