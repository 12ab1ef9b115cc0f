"""Turns a file's bytes into text."""

import json
import math

_TABLE_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def decode_text(data: bytes) -> str:
    """For settings and JSON: UTF-8, -16 or -32, with or without a byte-order mark. Raises UnicodeError otherwise."""
    return data.decode(json.detect_encoding(data))


def decode_table(data: bytes) -> str:
    """For tables, which Excel saves in a code page. Valid Unicode is always read as Unicode."""
    from charset_normalizer import from_bytes

    # Ids are not prose. Given a real sample, the library would take UTF-8 that looks odd for another encoding.
    found = from_bytes(data, 1, 1, math.inf, cp_isolation=_TABLE_ENCODINGS, preemptive_behaviour=False)
    return str(found.best())
