"""The cache folder: `winners/<mask>/<key>.json`, `kernels/<name>.bin`, `logs/` and `locks/`.

Files are written under a temporary name and renamed, and each carries a digest of its content. A damaged
file, or one in a format from a later release, is a miss.
"""

import contextlib
import hashlib
import json
import os
import secrets
import socket
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import filelock
import torch

from sparta_tune.backends import Device, Source
from sparta_tune.ops import Problem
from sparta_tune.store.winner import OPTIONAL_FIELDS, Key, Winner, digest, is_key, problem_key

FORMAT = 3
"""Of winners. Earlier ones lack some fields, which `Winner`'s defaults stand for."""
_BINARY_HEADER = b"sparta_tune kernel 1\n"


def binary_name(source: Source, device: Device) -> str:
    return digest([source.digest, device.target, device.compiler()])


class Cache:
    """Winners and binaries in `folder`, else in `$SPARTA_TUNE_CACHE`, else in the user's cache directory.

    What cannot be written stays in memory, with one warning.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        folder = folder or os.environ.get("SPARTA_TUNE_CACHE")
        if not folder:
            import platformdirs

            folder = platformdirs.user_cache_dir("sparta_tune")
        self.folder = Path(os.path.expanduser(folder)).absolute()
        self._unwritten: dict[Path, bytes] = {}
        self._warned = False

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def unwritten(self) -> int:
        """How many entries are only in memory."""
        return len(self._unwritten)

    def winner_path(self, key: Key) -> Path:
        return self.folder / "winners" / digest([key["op"], key["mask"]]) / f"{digest(key)}.json"

    def binary_path(self, name: str) -> Path:
        return self.folder / "kernels" / f"{name}.bin"

    def winner(self, key: Key) -> Winner | None:
        found = decode_winner(self._read(self.winner_path(key)))
        return found if found and found.key == key else None

    def winners(self, like: Key | None = None) -> Iterator[Winner]:
        """Every sound winner, or only those for the same primitive and mask as `like`."""
        folder = self.winner_path(like).parent if like else self.folder / "winners"
        found = (decode_winner(self._read(path)) for path in sorted(folder.rglob("*.json")))
        return (winner for winner in found if winner)

    def fault(self, path: Path) -> str:
        """What is wrong with a winner's file, as the end of a sentence, or "" if it is sound or absent."""
        try:
            content = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return ""
        except OSError as error:
            return f"cannot be read ({error.strerror}): {path}"
        if later := later_format(content):
            return f"is in format {later}, from a later release, and this one reads up to {FORMAT}: {path}"
        winner = decode_winner(content)
        return "" if winner and self.winner_path(winner.key) == path else f"is damaged: {path}"

    def winners_of(self, problem: Problem) -> list[Winner]:
        """The problem's winners, on whatever hardware."""
        key = problem_key(problem)
        wanted = dict.fromkeys(OPTIONAL_FIELDS) | key
        return [w for w in self.winners(like=key) if all(w.key.get(name) == wanted[name] for name in wanted)]

    def put_winner(self, winner: Winner) -> None:
        self._write(self.winner_path(winner.key), encode_winner(winner))

    def binary(self, name: str) -> bytes | None:
        return decode_binary(name, self._read(self.binary_path(name)))

    def put_binary(self, name: str, binary: bytes) -> None:
        self._write(self.binary_path(name), encode_binary(name, binary))

    @contextlib.contextmanager
    def measuring(self, device: Device, timeout: float | None) -> Iterator[None]:
        """Be the one process that measures on `device`. Raises `TimeoutError` after `timeout` seconds."""
        place = [socket.gethostname(), _physical(device.torch_device)]
        lock = filelock.FileLock(self.folder / "locks" / f"{digest(place)}.lock")
        try:
            lock.acquire(timeout=-1 if timeout is None else max(0, timeout))
        except filelock.Timeout:
            raise TimeoutError("another process is measuring on this device") from None
        except OSError as error:
            self.cannot_write(error)
        try:
            yield
        finally:
            lock.release()

    def cannot_write(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            place = error.filename or self.folder
            warnings.warn(
                f"cannot write to {place}, so this tuning may not be kept: {error.strerror}", stacklevel=2
            )

    def _read(self, path: Path) -> bytes:
        try:
            return self._unwritten.get(path) or path.read_bytes()
        except OSError:
            return b""

    def _write(self, path: Path, content: bytes) -> None:
        try:
            write_atomically(path, content)
        except OSError as error:
            self._unwritten[path] = content
            self.cannot_write(error)


def _physical(device: torch.device) -> str:
    """A name that processes agree on, though each of dask-cuda's workers calls its own GPU cuda:0."""
    if device.type != "cuda":
        return device.type
    visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), device.index or 0
    return f"cuda:{dict(enumerate(visible.split(',') if visible else [])).get(index, index)}"


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(8)}.tmp")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # not the temporary name
    finally:
        temporary.unlink(missing_ok=True)


def encode_winner(winner: Winner) -> bytes:
    record = asdict(winner)
    return json.dumps({"format": FORMAT, "digest": digest(record), "winner": record}, indent=1).encode()


def decode_winner(content: bytes) -> Winner | None:
    try:
        entry = json.loads(content)
        sound = entry["format"] in (1, 2, FORMAT) and entry["digest"] == digest(entry["winner"])
        return Winner(**entry["winner"]) if sound and is_key(entry["winner"]["key"]) else None
    except (ValueError, KeyError, TypeError):
        return None


def later_format(content: bytes) -> int | None:
    """The format of a winner's file, if it is from a later release."""
    try:
        found = json.loads(content)["format"]
        return int(found) if found > FORMAT else None
    except (ValueError, KeyError, TypeError, OverflowError):
        return None


def decode_binary(name: str, content: bytes) -> bytes | None:
    binary = content[len(_BINARY_HEADER) + hashlib.sha256().digest_size :]
    return binary if content == encode_binary(name, binary) else None


def encode_binary(name: str, binary: bytes) -> bytes:
    """The digest covers the name too, so that one sound kernel cannot pass for another."""
    return _BINARY_HEADER + hashlib.sha256(name.encode() + binary).digest() + binary
