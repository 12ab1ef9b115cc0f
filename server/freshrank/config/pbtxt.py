"""Reads protobuf's text format with no schema.

`text_format.Parse` needs Triton's whole schema, and then either refuses a field that is newer than it or drops the
field in silence. Only its tokenizer is used, so that every field can be named.
"""

from typing import Any, TypeAlias

Message: TypeAlias = dict[str, list["str | Message"]]  # every field as if repeated, and every scalar as text

MAX_DEPTH = 32


def parse_pbtxt(text: str) -> Message:
    """Raises ValueError, with the line."""
    from google.protobuf import text_format

    tokens: Any = text_format.Tokenizer(text.split("\n"))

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
