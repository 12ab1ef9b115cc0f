"""Turns a file's bytes into text."""

import codecs
import io
import json
import math
from typing import IO, Any

_TABLE_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_SAMPLE_BYTES = 2**20


def decode_text(data: bytes) -> str:
    """For settings and JSON: UTF-8, -16 or -32, with or without a byte-order mark. Raises UnicodeError otherwise."""
    return data.decode(json.detect_encoding(data))


def decode_table(data: bytes) -> str:
    """For tables, which Excel saves in a code page. Valid Unicode is always read as Unicode."""
    return str(_best_match(data))


def open_table_text(file: IO[bytes]) -> io.TextIOWrapper:
    """As `decode_table`, for a file too large to hold. The first block that is not all ASCII tells the encoding."""
    first = sample = file.read(_SAMPLE_BYTES)
    while sample.isascii() and b"\0" not in sample and (block := file.read(_SAMPLE_BYTES)):
        sample = block
    match = _best_match(sample if b"\0" in first else sample + file.readline(_SAMPLE_BYTES))  # whole characters
    file.seek(0)
    encoding = "utf_8_sig" if first.startswith(codecs.BOM_UTF8) else match.encoding
    return io.TextIOWrapper(file, encoding, newline="")


def _best_match(data: bytes) -> Any:
    from charset_normalizer import from_bytes

    # Ids are not prose. Given a real sample, the library would take UTF-8 that looks odd for another encoding.
    found = from_bytes(data, 1, 1, math.inf, cp_isolation=_TABLE_ENCODINGS, preemptive_behaviour=False)
    return found.best()
