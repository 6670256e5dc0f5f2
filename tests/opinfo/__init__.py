"""Compares us with eager on PyTorch's own table of operator samples."""
