"""Reading the text files that users write."""

import functools
import io
import os

import webencodings

_CHUNK_BYTES = 2**16


def read_start(path: str | os.PathLike[str], characters: int) -> str:
    """UTF-8, or the UTF-16 that a byte order mark announces. Every line ends in a line feed."""
    text = ""
    try:
        with open(path, "rb") as file:
            chunks = iter(functools.partial(file.read, _CHUNK_BYTES), b"")
            for part in webencodings.iter_decode(chunks, "utf-8", errors="strict")[0]:
                if len(text := text + part) >= characters:
                    break
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(
            f"{path} holds zero bytes, as UTF-16 with no byte order mark and UTF-32 do: save it as UTF-8"
        )
    return io.StringIO(text[:characters], newline=None).read()
