"""Reads protobuf's text format with no schema.

`text_format.Parse` needs Triton's whole schema, and then either refuses a field that is newer than it or drops the
field in silence. Only its tokenizer is used, so that every field can be named.
"""

from pathlib import PurePosixPath
from typing import Any, TypeAlias

from freshrank.files.text import decode_text
from session_group.tensors import quote

Message: TypeAlias = dict[str, list["str | Message"]]  # every field as if repeated, and every scalar as text

MAX_DEPTH = 32
MAX_BYTES = 2**20
_FLAGS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def parse_pbtxt(data: bytes) -> Message:
    """Raises ValueError, with the line."""
    from google.protobuf import text_format

    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES} bytes")
    tokens: Any = text_format.Tokenizer(decode_text(data).split("\n"))

    def message(closer: str, depth: int) -> Message:
        if depth > MAX_DEPTH:
            raise tokens.ParseError(f"expected at most {MAX_DEPTH} levels of nesting")
        fields: Message = {}
        while not tokens.TryConsume(closer):
            if not tokens.token.isidentifier():
                raise tokens.ParseError(f"expected a field's name{f' or {closer}' if closer else ''}")
            values = fields.setdefault(tokens.ConsumeIdentifier(), [])
            tokens.TryConsume(":")
            if tokens.TryConsume("["):
                while not tokens.TryConsume("]"):
                    values.append(value(depth))
                    tokens.TryConsume(",")
            else:
                values.append(value(depth))
            tokens.TryConsume(",") or tokens.TryConsume(";")
        return fields

    def value(depth: int) -> str | Message:
        token: str = tokens.token
        if token.startswith(("'", '"')):
            return str(tokens.ConsumeByteString(), errors="replace")
        if token in ("", *"}>[],;:"):
            raise tokens.ParseError("expected a value")
        tokens.NextToken()
        return message("}" if token == "{" else ">", depth + 1) if token in ("{", "<") else token

    try:
        return message("", 0)
    except text_format.ParseError as error:
        raise ValueError(f"line {error.GetLine()}: {str(error).rpartition(': ')[2][:200]}") from None


def messages(message: Message, field: str) -> list[Message]:
    """Leaves the field in place, so that what is not taken out of these is still there at the end."""
    values = message.get(field, [])
    if not all(isinstance(value, dict) for value in values):
        raise ValueError(f"{field} takes fields in braces")
    return [value for value in values if isinstance(value, dict)]


def take_text(message: Message, field: str) -> str:
    """Like each `take_`, it removes the field. As in protobuf, one that is not set is empty, 0 or false."""
    value = (message.pop(field, None) or [""])[-1]
    if not isinstance(value, str):
        raise ValueError(f"{field} takes a value, not fields in braces")
    return value


def take_numbers(message: Message, field: str, least: int = 0) -> list[int]:
    numbers = []
    for value in message.pop(field, []):
        whole = isinstance(value, str) and value.removeprefix("-").isdecimal() and len(value) <= 20
        if not whole or int(str(value)) < least:
            raise ValueError(f"{field} must be a whole number of at least {least}, not {quote(str(value))}")
        numbers.append(int(str(value)))
    return numbers


def take_number(message: Message, field: str) -> int:
    return (take_numbers(message, field) or [0])[-1]


def take_flag(message: Message, field: str) -> bool:
    if (value := take_text(message, field).lower() or "0") not in _FLAGS:
        raise ValueError(f"{field} must be true or false, not {quote(value)}")
    return _FLAGS[value]


def take_enum(message: Message, field: str, *names: str) -> str:
    """`names` are in the order of their numbers, by which they may be given too."""
    value = take_text(message, field) or "0"
    if (name := {str(number): name for number, name in enumerate(names)}.get(value, value)) not in names:
        raise ValueError(f"{field} must be one of {', '.join(names)}, not {quote(value)}")
    return name


def take_file_name(message: Message, field: str) -> str:
    path = PurePosixPath(name := take_text(message, field))
    if name and (path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name):
        raise ValueError(f"{field} must name a file inside the model's folder, not {quote(name)}")
    return str(path) if name else ""
