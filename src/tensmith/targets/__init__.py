"""Turns scheduled kernels into code for a machine."""
