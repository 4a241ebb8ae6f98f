"""Trial logs as one HTML page, with no script and nothing to fetch."""

import base64
import statistics
import struct
import zlib
from pathlib import Path
from typing import Any

import jinja2

from sparta_tune.jobs.logged import Searched, folded, knobs

_MOST_BARS = 8


def render(searches: list[Searched], models: list[dict[str, Any]]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"ms": _ms, "knobs": knobs, "png": _png, "median": statistics.median}
    template = environment.from_string(Path(__file__).with_name("report.html.j2").read_text("utf-8"))
    return template.render(searches=searches, kinds=folded(searches), models=models, most_bars=_MOST_BARS)


def _ms(value: float) -> str:
    return f"{value:.0f} ms" if value >= 100 else f"{value:.3g} ms"


def _png(bands: list[str]) -> str:
    """A log's thumbnail as the address of a 4-bit image: its digits are the pixels."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    palette = bytes(255 + (ink - 255) * level // 15 for level in range(16) for ink in (16, 52, 110))
    pixels = b"".join(b"\0" + bytes.fromhex(band + "0" * (len(band) % 2)) for band in bands)
    header = struct.pack(">IIBBBBB", len(bands[0]), len(bands), 4, 3, 0, 0, 0)
    chunks = [(b"IHDR", header), (b"PLTE", palette), (b"IDAT", zlib.compress(pixels)), (b"IEND", b"")]
    image = b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks)
    return "data:image/png;base64," + base64.b64encode(image).decode()
