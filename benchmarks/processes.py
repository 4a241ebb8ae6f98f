"""Peak memory, from /proc: `ru_maxrss` would count the memory of the process that started one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def peak_megabytes(pid: int | str = "self") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def resident_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def reset_peaks() -> None:
    """Those of this process and of its worker start again from their present sizes."""
    for pid in ("self", *_children(os.getpid())):
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def worker_megabytes() -> float:
    """The peak of the measuring worker, which waits a while after `tune` for another call."""
    return max(map(peak_megabytes, _children(os.getpid())), default=0)


def _children(pid: int) -> Iterator[int]:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # a process that has just ended
            _, after_name = stat.read_text().rsplit(")", 1)
            state, parent = after_name.split()[:2]
            if int(parent) == pid and state != "Z":
                yield int(stat.parent.name)
