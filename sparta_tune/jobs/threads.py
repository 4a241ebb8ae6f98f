"""Measuring at a job's number of CPU threads."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def use_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count not in (None, before):
        torch.set_num_threads(count or before)
    try:
        yield
    finally:
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)
