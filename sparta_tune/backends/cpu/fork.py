"""Keeping OpenMP usable in a forked child, which has none of its parent's threads and would wait for them."""

import ctypes
import os

_HARD = 2


def release_threads_before_each_fork() -> None:
    """The parent and the child then each start their own, at their next parallel region."""
    if hasattr(os, "register_at_fork") and (
        pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    ):
        os.register_at_fork(before=lambda: pause(_HARD))
