"""Errors as gRPC statuses."""

import logging
import math
from enum import IntEnum

from freshrank.api.grpc.transport import Transport
from session_group.errors import FreshrankError

# An error's text travels percent-encoded in a trailer, and clients drop trailers over 8 KiB.
_MAX_DETAIL_BYTES = 2400

_log = logging.getLogger(__name__)


class Code(IntEnum):
    OK = 0
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class UnsupportedError(FreshrankError):
    """The caller used a part of gRPC that the server lacks."""

    kind = "unsupported"


_CODES = {
    "invalid": Code.INVALID_ARGUMENT,
    "not_found": Code.NOT_FOUND,
    "too_large": Code.RESOURCE_EXHAUSTED,
    "unauthenticated": Code.UNAUTHENTICATED,
    "unavailable": Code.UNAVAILABLE,
    "deadline": Code.DEADLINE_EXCEEDED,
    "unsupported": Code.UNIMPLEMENTED,
}


def code_of(error: FreshrankError) -> Code:
    return _CODES.get(error.kind, Code.INTERNAL)


def details_of(error: FreshrankError) -> str:
    return str(error).encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")


def retry_after_ms(error: FreshrankError) -> int | None:
    """Only a refusal for overload has one."""
    seconds = getattr(error, "retry_after_s", None)
    return None if seconds is None else math.ceil(1000 * seconds)


def finish(transport: Transport, call_id: int, error: FreshrankError | None) -> None:
    if error is None:
        transport.finish(call_id, Code.OK, "", None)
    else:
        transport.finish(call_id, code_of(error), details_of(error), retry_after_ms(error))


def as_failure(error: Exception) -> FreshrankError:
    """What the caller is told. An error that nobody meant to raise is logged, and its text stays in the log."""
    if isinstance(error, FreshrankError):
        return error.without_frames()
    _log.error("a gRPC call failed unexpectedly", exc_info=error)
    return FreshrankError(f"internal error ({type(error).__name__}); the server's log has the details")
