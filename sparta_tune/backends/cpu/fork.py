"""Keeping OpenMP usable in a forked child, which has none of its parent's threads and would wait for them."""

import ctypes
import os

_HARD = 2


def release_threads_before_each_fork() -> None:
    """For GNU's OpenMP. The parent and the child then each start their own, at their next parallel region.

    Intel's and LLVM's, which have `kmp_` functions, see to a fork themselves. Pausing them would shut down
    the threads of every caller, in the middle of their work, and forget `torch.set_num_threads`.
    """
    if hasattr(os, "register_at_fork"):
        process = ctypes.CDLL(None)
        if hasattr(process, "omp_pause_resource_all") and not hasattr(process, "kmp_get_blocktime"):
            os.register_at_fork(before=lambda: process.omp_pause_resource_all(_HARD))
