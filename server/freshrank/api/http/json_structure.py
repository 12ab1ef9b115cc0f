"""The nesting of JSON, read from its brackets and commas without making an object for each value.

Parsed whole, a list of small numbers takes about twenty times the memory of its text. Every text given here is in
UTF-8 and, except for `quote_non_finite`, is valid JSON.
"""

from collections.abc import Iterator

import numpy as np

from session_group.errors import TooLargeError

PIECE_BYTES = 2**16
MAX_NON_FINITE_VALUES = 2**20

# Punctuation outside strings is replaced by these, which UTF-8 never uses.
_MARKS = b"\xf8\xf9\xfa\xfb\xfc"
_OPEN, _CLOSE, _COMMA, _OPEN_OBJECT, _CLOSE_OBJECT = (bytes([one]) for one in _MARKS)
_MARK, _UNMARK = bytes.maketrans(b"[],{}", _MARKS), bytes.maketrans(_MARKS, b"[],{}")
_MARK_CAPITALS = bytes.maketrans(b"NI", b"\xfd\xfe")
_BRACKETS = _OPEN + _OPEN_OBJECT + _CLOSE + _CLOSE_OBJECT
_STEPS = bytes.maketrans(_BRACKETS, b"\x01\x01\xff\xff")
# What the bare words become. The needless escape tells them from a caller's own strings.
_NAN, _INFINITY, _MINUS_INFINITY = rb'"N\u0061N"', rb'"I\u006efinity"', rb'"-I\u006efinity"'


def _all_but(kept: bytes) -> bytes:
    return bytes(set(range(256)) - set(kept))


_NOT_LIST_MARKS, _NOT_BRACKET_MARKS = _all_but(_OPEN + _CLOSE + _COMMA), _all_but(_BRACKETS)
_NOT_BRACKETS_OR_QUOTES = _all_but(b'[]{}"')


def measure(text: bytes) -> tuple[int, int]:
    """How deeply a document is nested, and how many objects it has."""
    marked = mark(_without_escapes(text).translate(None, _NOT_BRACKETS_OR_QUOTES).replace(b'""', b""))
    steps = np.frombuffer(marked.translate(_STEPS, _NOT_BRACKET_MARKS), np.int8)
    # A sum that overflows has passed any limit on the way.
    return int(steps.cumsum(dtype=np.int16).max(initial=0)), marked.count(_OPEN_OBJECT)


def quote_non_finite(text: bytes) -> bytes:
    """Python's `json`, and so tritonclient, writes NaN and the infinities as bare words. This makes them strings."""
    if b"NaN" not in text and b"Infinity" not in text:
        return text
    marked = bytes(mark(text, _MARK_CAPITALS))
    if marked.count(b"\xfd") // 2 + marked.count(b"\xfe") > MAX_NON_FINITE_VALUES:
        raise TooLargeError(f"the JSON has over {MAX_NON_FINITE_VALUES} values that are NaN or infinite")
    marked = marked.replace(b"\xfda\xfd", _NAN).replace(b"-\xfenfinity", _MINUS_INFINITY)
    return marked.replace(b"\xfenfinity", _INFINITY)


def had_non_finite(quoted: bytes) -> bool:
    """Whether `quote_non_finite` made any of the strings in this text."""
    return b"\\u006" in quoted and any(word in quoted for word in (_NAN, _INFINITY, _MINUS_INFINITY))


class NestedLists:
    def __init__(self, text: bytes) -> None:
        self._marked = mark(text)

    def sizes(self) -> list[int] | None:
        """The length of the lists at each level, outermost first, or None if they differ within a level."""
        marks, sizes, item = self._marked.translate(None, _NOT_LIST_MARKS), list[int](), b""
        depth = len(marks) - len(marks.lstrip(_OPEN))
        for level in range(1, depth + 1):  # from the innermost, going by the first list of each level
            length = marks.find(_CLOSE * level) + level - (depth - level)
            sizes.insert(0, (length - 1) // (len(item) + 1))
            item = _OPEN + (item + _COMMA) * (sizes[0] - 1) + item + _CLOSE
        if item != marks:
            return None
        if sizes[-1:] == [1] and not self._marked.lstrip(_OPEN + _CLOSE + _COMMA + b" \t\r\n"):
            sizes[-1] = 0  # `[]` has as many commas as `[7]`
        return sizes

    def flat_pieces(self) -> Iterator[bytes]:
        """The values in order, as short JSON lists."""
        start = 0
        while start < len(self._marked):
            comma = self._marked.find(_COMMA, start + PIECE_BYTES)
            stop = len(self._marked) if comma < 0 else comma
            yield b"[" + self._marked[start:stop].translate(_UNMARK, _OPEN + _CLOSE) + b"]"
            start = stop + 1


def _without_escapes(text: bytes) -> bytes:
    """Of the same length, and with quotes only where strings begin and end."""
    return text.replace(b"\\\\", b"..").replace(b'\\"', b"..") if b"\\" in text else text


def mark(text: bytes, table: bytes = _MARK) -> bytes | bytearray:
    """Translates the bytes that are outside strings."""
    if b'"' not in text:
        return text.translate(table)
    unescaped, marked, began_in_string = _without_escapes(text), bytearray(len(text)), False
    for start in range(0, len(text), PIECE_BYTES):  # whole, the masks would be several times the text
        span = slice(start, start + PIECE_BYTES)
        in_string = np.logical_xor.accumulate(np.frombuffer(unescaped[span], np.uint8) == ord('"')) ^ began_in_string
        original, replaced = (np.frombuffer(one, np.uint8) for one in (text[span], text[span].translate(table)))
        marked[span], began_in_string = np.where(in_string, original, replaced).tobytes(), in_string[-1]
    return marked
