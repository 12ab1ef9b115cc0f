"""What a caller of the benchmark endpoint may ask for. It names a model, and never a path or an address."""

import math
import re
from typing import Any

import msgspec
from msgspec import Struct

from freshrank.files.text import decode_text
from freshrank.loadgen.spec import Spec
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
}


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
    values = {name: value for name, value in given.items() if value not in (None, "")}
    values |= {name: spelled(values[name]) for name in values.keys() & {"scenario", "protocol", "ids"}}
    try:
        request = msgspec.convert(values, BenchmarkRequest, strict=False)
        for name, most in _LIMITS.items():
            if (value := getattr(request, name)) is not None and (value > most or math.isnan(value)):
                raise SettingsError(f"{name} is {value}, over this endpoint's limit of {most}; use `freshrank bench`")
        counts = request.spec("").counts()
    except (msgspec.ValidationError, SettingsError) as error:
        raise InvalidRequestError(str(error)) from None
    if counts and counts.most > MAX_CANDIDATES:
        raise InvalidRequestError(f"candidates goes up to {counts.most}, over the limit of {MAX_CANDIDATES}")
    if request.protocol == "in-process":
        raise InvalidRequestError("protocol is in-process, which a running server has not; use grpc, http or http-json")
    return request


def spelled(word: Any) -> Any:
    """`SingleStream` and `single_stream` are `single-stream`."""
    if not isinstance(word, str):
        return word
    return re.sub(r"(?<=.)(stream|json|process)$", r"-\1", re.sub(r"[-_\s]", "", word.lower()))
