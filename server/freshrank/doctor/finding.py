"""One line of the doctor's report."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    """What is `missing` is optional. A `problem` is something that is there, and mismatched or broken."""

    name: str
    status: Literal["ok", "missing", "problem", "skipped"]
    detail: str
    fix: str = ""
    output: str = ""  # the end of what a failed check printed
