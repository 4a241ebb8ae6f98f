"""Finding what a cache no longer needs. Only files that are named as the cache names them are considered."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

from sparta_tune.store.cache import Cache, decode_winner, later_format

_NAME = "[0-9a-f]" * 32
_LOG_DAYS = 30
_IN_USE_DAYS = 1 / 24
"""A file this new may belong to a search that is still running."""


def unneeded(cache: Cache, days: float = math.inf) -> Iterator[tuple[Path, str]]:
    """Each file to remove, with the reason. Winners go only if damaged, or older than `days`."""

    def is_older(path: Path, limit: float) -> bool:
        return time.time() - path.stat().st_mtime >= min(days, limit) * 86400

    used = set()
    for path in sorted(cache.folder.glob(f"winners/{_NAME}/{_NAME}.json")):
        content = path.read_bytes()
        winner = decode_winner(content)
        if is_older(path, days):
            yield path, "old winners"
        elif winner is None:
            if not later_format(content):
                yield path, "damaged winners"
        elif winner.binary and cache.binary(winner.binary) is None:
            yield path, "winners with no kernel"
        else:
            used.add(winner.binary)
    for pattern, limit, reason in [
        (f"kernels/{_NAME}.bin", _IN_USE_DAYS, "kernels that no winner uses"),
        (f"kernels/{_NAME}.bin.*.tmp", _IN_USE_DAYS, "unfinished writes"),
        (f"winners/{_NAME}/{_NAME}.json.*.tmp", _IN_USE_DAYS, "unfinished writes"),
        (f"logs/{'[0-9]' * 8}-*-*.jsonl", _LOG_DAYS, "old logs"),
    ]:
        found = sorted(cache.folder.glob(pattern))
        yield from ((path, reason) for path in found if path.stem not in used and is_older(path, limit))
