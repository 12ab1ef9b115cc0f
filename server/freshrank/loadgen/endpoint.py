"""What a caller of the benchmark endpoint may ask for. It names a model, and never a path or an address."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from freshrank.files.text import decode_text
from freshrank.loadgen.spec import BOUNDS, Spec
from session_group.delta import nearest
from session_group.errors import InvalidRequestError, SettingsError
from session_group.tensors import quote

MAX_BODY_BYTES = 2**14
MAX_CANDIDATES = 8192
_LIMITS = {
    "qps": 200_000,
    "latency_ms": 60_000,
    "duration_s": 600,
    "warmup_s": 60,
    "concurrency": 1024,
    "samples": 65_536,
    "seed": BOUNDS["seed"][1],
}
_WHOLE = ("concurrency", "samples", "seed")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_FLAG = re.compile(r"(?<![\w-])--([a-z-]+)")


class FieldError(InvalidRequestError):
    """One field's value is wrong. The text begins with the field's name."""

    def __init__(self, field: str, value: Any, wanted: str) -> None:
        shown = quote(value) if isinstance(value, str) else msgspec.json.encode(value).decode()[:40]
        super().__init__(f"{field} is {shown}; it must be {wanted}")
        self.field = field


class BenchmarkRequest(Struct, frozen=True, kw_only=True):
    """Each field is the `Spec`'s of the same name."""

    model: str = ""
    scenario: str = "server"
    qps: float | None = None
    latency_ms: float | None = None
    duration_s: float = 10
    warmup_s: float = 1
    protocol: str = "grpc"
    candidates: int | str | None = None
    ids: str = "uniform"
    concurrency: int = 64
    samples: int | None = None
    seed: int = 0

    def spec(self, target: str, **fixed: Any) -> Spec:
        counts = None if self.candidates is None else str(self.candidates)
        values: dict[str, Any] = {**msgspec.structs.asdict(self), "candidates": counts, **fixed}
        return Spec(target=target, **values)


def parse_request(body: bytes) -> BenchmarkRequest:
    """A field that is null or empty was not given."""
    if len(body) > MAX_BODY_BYTES:
        raise InvalidRequestError(f"the body is {len(body)} bytes, over the limit of {MAX_BODY_BYTES}")
    try:
        given = msgspec.json.decode(decode_text(body).strip() or "{}", type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f'the body must be a JSON object, such as {{"qps": 100}}: {error}') from None
    if (odd := next((name for name in given if name not in BenchmarkRequest.__struct_fields__), None)) is not None:
        raise InvalidRequestError(
            f"a benchmark has no field {quote(odd)}; {nearest(odd, BenchmarkRequest.__struct_fields__)}"
        )
    values = {name: value for name, value in given.items() if value is not None and str(value).strip()}
    values |= {name: spelled(values[name]) for name in values.keys() & {"scenario", "protocol", "ids"}}
    values |= {name: _number(name, value) for name, value in values.items() if name in _LIMITS}
    if "candidates" in values:
        values["candidates"] = _candidates(values["candidates"])
    try:
        request = msgspec.convert(values, BenchmarkRequest, strict=False)
        request.spec("")
    except (msgspec.ValidationError, SettingsError) as error:
        raise InvalidRequestError(str(error)) from None
    if request.protocol == "in-process":
        raise InvalidRequestError("protocol is in-process, which a running server has not; use grpc, http or http-json")
    return request


def _number(field: str, given: Any) -> float:
    """A comma is a decimal point, as some keyboards give it, unless it groups thousands."""
    least, most, whole, text = BOUNDS[field][0], _LIMITS[field], field in _WHOLE, str(given).strip()
    with suppress(ValueError):
        value = float(text.replace(",", "" if _THOUSANDS.fullmatch(text) else "."))
        if least <= value <= most and (value.is_integer() or not whole):
            return int(value) if whole else value
    raise FieldError(field, given, f"a {'whole ' * whole}number from {least:,} to {most:,}")


def _candidates(given: Any) -> int | str:
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), str(given)).removesuffix(".0")
    with suppress(SettingsError):
        if (counts := Spec(target="", candidates=text).counts()) and counts.most <= MAX_CANDIDATES:
            return given if isinstance(given, int) else text
    wanted = f"a count from 1 to {MAX_CANDIDATES:,}, a range such as 100-700, or one with a mean, such as 100-700:270"
    raise FieldError("candidates", given, wanted)


def without_flags(message: str) -> str:
    """A message of `freshrank bench`, for the endpoint's callers, who have fields and not flags."""
    clauses = []
    for clause in message.split("; "):
        fields = {flag: field for flag in _FLAG.findall(clause) if (field := _field_of(flag))}
        if "requests" in fields:
            clause = "give the model a warm-up file of requests that it accepts"
        elif not set(fields.values()) <= set(BenchmarkRequest.__struct_fields__):
            clause = "`freshrank bench` has a setting for that"
        for flag, field in fields.items():
            clause = clause.replace(f"--{flag}", field)
        clauses.append(clause)
    return "; ".join(clauses)


def _field_of(flag: str) -> str | None:
    """None for a flag that is not the benchmark's, such as one in a server's refusal."""
    names = (flag.replace("-", "_") + ending for ending in ("", "s", "_s"))
    return next((name for name in names if name in Spec.__struct_fields__), None)


def spelled(word: Any) -> Any:
    """`SingleStream` and `single_stream` are `single-stream`."""
    if not isinstance(word, str):
        return word
    return re.sub(r"(?<=.)(stream|json|process)$", r"-\1", re.sub(r"[-_\s]", "", word.lower()))
