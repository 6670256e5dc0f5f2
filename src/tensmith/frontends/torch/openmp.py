"""Keeps PyTorch's operators from hanging in a forked child.

GNU OpenMP has a team of workers for each thread that has run a parallel operator. A child lacks
them, and waits for them for ever. So the forking thread's team ends first, and each process starts
a new one when it needs it.
"""

import ctypes
import os

import torch

_PAUSE_SOFT = 1  # omp_pause_soft, which keeps the settings


def end_workers_before_forks() -> None:
    pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    if pause is not None:
        # A child that has lost its team already, as a DataLoader's may have, keeps to one thread.
        os.register_at_fork(before=lambda: torch.get_num_threads() > 1 and pause(_PAUSE_SOFT))
