"""A bundle: winners and their binaries in one ZIP file, with a manifest of digests."""

import hashlib
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import sparta_tune
from sparta_tune.store.cache import (
    Cache,
    decode_binary,
    decode_winner,
    encode_binary,
    encode_winner,
    write_atomically,
)
from sparta_tune.store.winner import Winner, digest

FORMAT = 3
"""It differs from the earlier ones only in the format of the winners inside."""
LARGEST_BUNDLE = 1 << 30
"""Bytes, once unpacked, as is `LARGEST_MEMBER`."""
LARGEST_MEMBER = 1 << 25
_MANIFEST = "manifest.json"
_MEMBER = re.compile(r"winners/[0-9a-f]{32}\.json|kernels/[0-9a-f]{32}\.bin")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


def export_bundle(cache: Cache, winners: Iterable[Winner], path: Path) -> int:
    """Writes the file whole or not at all, and returns the number of winners in it."""
    members = {}
    for winner in winners:
        members[f"winners/{digest(winner.key)}.json"] = encode_winner(winner)
        if winner.binary:
            binary = cache.binary(winner.binary)
            if binary is None:
                raise ValueError(
                    f"the kernel of winner {digest(winner.key)[:12]} is missing or damaged: "
                    "tune again to rebuild it, or prune the cache to leave the winner out"
                )
            members[f"kernels/{winner.binary}.bin"] = encode_binary(winner.binary, binary)
    if not members:
        raise ValueError(f"there is no winner to export in {cache.folder}")
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    manifest = {"format": FORMAT, "release": sparta_tune.__version__, "sha256": digests}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in [(_MANIFEST, json.dumps(manifest).encode()), *sorted(members.items())]:
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # undated, so repeatable
    write_atomically(path, packed.getvalue())
    return sum(name.startswith("winners/") for name in members)


def import_bundle(cache: Cache, path: Path) -> tuple[list[Winner], str]:
    """The winners that were added, and the release that made them. A bundle with any fault adds nothing."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                release, digests = _manifest(archive)
                winners, binaries = _entries(_members(archive, digests))
        except (*_DAMAGE, OSError) as error:
            raise ValueError(f"{path} is not a usable bundle: {error}") from None
    # Nothing is extracted by its name in the archive: the cache places each entry by its content.
    for name, binary in binaries.items():
        write_atomically(cache.binary_path(name), encode_binary(name, binary))
    for winner in winners:
        write_atomically(cache.winner_path(winner.key), encode_winner(winner))
    return winners, release


def _manifest(archive: zipfile.ZipFile) -> tuple[str, dict[str, str]]:
    sizes = [member.file_size for member in archive.infolist()]
    if sum(sizes) > LARGEST_BUNDLE or max(sizes, default=0) > LARGEST_MEMBER:
        raise ValueError(
            f"it unpacks to {sum(sizes):,} bytes, and the limits are {LARGEST_BUNDLE:,} in all "
            f"and {LARGEST_MEMBER:,} for one file"
        )
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in archive.infolist()):
        raise ValueError("it is compressed by another method than deflate")
    try:
        manifest = json.loads(_read(archive, _MANIFEST))
        if manifest["format"] not in (1, 2, FORMAT):
            raise ValueError(f"its format is {manifest['format']!r}, and this release reads up to {FORMAT}")
        return str(manifest["release"]), dict(manifest["sha256"])
    except (KeyError, TypeError):
        raise ValueError(f"it has no sound {_MANIFEST}") from None


def _members(archive: zipfile.ZipFile, digests: dict[str, str]) -> Iterator[tuple[str, bytes]]:
    names = set(archive.namelist()) - {_MANIFEST}
    if stray := [name for name in names if not _MEMBER.fullmatch(name)]:
        raise ValueError(f"it holds {min(stray)!r:.100}, which is no path of a cache entry")
    if missing := digests.keys() - names:
        raise ValueError(f"it lacks {min(missing)!r:.100}")
    for name in sorted(names):
        content = _read(archive, name)
        if hashlib.sha256(content).hexdigest() != digests.get(name):
            raise ValueError(f"{name} does not match its digest")
        yield name, content


def _entries(members: Iterable[tuple[str, bytes]]) -> tuple[list[Winner], dict[str, bytes]]:
    winners, binaries = [], {}
    for name, content in members:
        stem = Path(name).stem
        if name.startswith("winners/") and (winner := decode_winner(content)):
            winners.append(winner)
        elif name.startswith("kernels/") and (binary := decode_binary(stem, content)):
            binaries[stem] = binary
        else:
            raise ValueError(f"{name} is damaged")
    if missing := {winner.binary for winner in winners if winner.binary} - binaries.keys():
        raise ValueError(f"it lacks the kernel {min(missing)!r:.100}")
    return winners, binaries


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as member:
        return member.read(LARGEST_MEMBER)  # a header may understate the size
