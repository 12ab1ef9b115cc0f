"""What a call can raise. The text is the server's own, where the server gave one."""

import math
import re
from typing import Any


class ClientError(Exception):
    """The base of every error that the client raises."""


class ConfigurationError(ClientError, ValueError):
    """An address, a certificate or another of the client's own settings is wrong."""


class AuthenticationError(ClientError):
    """The server wants a token, or another one."""


class InvalidRequestError(ClientError):
    """The request is wrong, and sending it again will not help."""


class NotFoundError(ClientError):
    """No such model, or no such version among those that the server retains."""


class TooLargeError(ClientError):
    """The request is over one of the server's limits."""


class UnavailableError(ClientError):
    """The server is unreachable, not ready, overloaded or behind `min_version`; the same request may succeed later."""

    _pushback_s: float | None = None  # how long the server asked the client to wait; infinite for no retry
    _dropped = False  # no handler refused it: the server was stopping, or the connection or stream had ended


class DeadlineExceededError(ClientError, TimeoutError):
    """The timeout passed first."""


class ServerError(ClientError):
    """The server failed, or its reply cannot be read."""


_BY_STATUS: dict[str, type[ClientError]] = {
    "INVALID_ARGUMENT": InvalidRequestError,
    "UNAUTHENTICATED": AuthenticationError,
    "PERMISSION_DENIED": AuthenticationError,
    "NOT_FOUND": NotFoundError,
    "RESOURCE_EXHAUSTED": TooLargeError,
    "UNAVAILABLE": UnavailableError,
    "CANCELLED": UnavailableError,  # how a stopping server ends a call that has not reached a handler
    "DEADLINE_EXCEEDED": DeadlineExceededError,
}


def from_rpc_error(error: Any) -> ClientError:
    failure = from_status(status := error.code().name, error.details())
    if isinstance(failure, UnavailableError):
        failure._dropped = status == "CANCELLED"
        for name, value in error.trailing_metadata() or ():
            if name == "grpc-retry-pushback-ms":
                failure._pushback_s = pushback_s(value)
    return failure


def pushback_s(milliseconds: str) -> float:
    """A negative or malformed value forbids a retry."""
    return int(milliseconds) / 1000 if re.fullmatch("[0-9]{1,9}", milliseconds) else math.inf


def from_status(status: str, text: str) -> ClientError:
    return _BY_STATUS[status](text) if status in _BY_STATUS else ServerError(f"{status}: {text}")
