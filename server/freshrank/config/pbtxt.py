"""Protobuf's text format, read with no schema, so that fields we do not know can be named instead of refused."""

import re
from typing import TypeAlias

from session_group.tensors import quote

Message: TypeAlias = dict[str, list["str | Message"]]  # every field as if repeated, and every scalar as text

MAX_DEPTH = 32
_TOKEN = re.compile(r"""\s+|#[^\n]*|("(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[\w.+-]+|.)""")
_WORD = re.compile(r"[\w.+-]+")
_CLOSERS = {"{": "}", "<": ">"}


def parse_pbtxt(text: str) -> Message:
    """Raises ValueError, with the line. Strings keep their escapes."""
    return _Parser(text).message("", 0)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = (match for match in _TOKEN.finditer(text) if match[1])
        self._next, self._position = "", 0  # the token is empty at the end
        self._take()

    def message(self, closer: str, depth: int) -> Message:
        if depth > MAX_DEPTH:
            raise self._expected(f"at most {MAX_DEPTH} levels of nesting")
        fields: Message = {}
        while not self._skip(closer):
            if not self._next.isidentifier():
                raise self._expected(f"a field's name{f' or {closer}' if closer else ''}")
            values = fields.setdefault(self._take(), [])
            self._skip(":")
            if self._skip("["):
                while not self._skip("]"):
                    values.append(self._value(depth))
                    self._skip(",")
            else:
                values.append(self._value(depth))
            self._skip(",", ";")
        return fields

    def _value(self, depth: int) -> str | Message:
        if self._next in _CLOSERS:
            return self.message(_CLOSERS[self._take()], depth + 1)
        if _WORD.fullmatch(self._next):
            return self._take()
        parts = []
        while len(self._next) > 1 and self._next[0] in "\"'":
            parts.append(self._take()[1:-1])
        if not parts:
            raise self._expected("a value")
        return "".join(parts)

    def _take(self) -> str:
        taken, match = self._next, next(self._tokens, None)
        self._next, self._position = (match[1], match.start()) if match else ("", len(self._text))
        return taken

    def _skip(self, *tokens: str) -> bool:
        if found := self._next in tokens:
            self._take()
        return found

    def _expected(self, wanted: str) -> ValueError:
        line = self._text.count("\n", 0, self._position) + 1
        return ValueError(f"line {line}: expected {wanted}, not {quote(self._next) if self._next else 'the end'}")
