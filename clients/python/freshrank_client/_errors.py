"""What a call can raise. The text is the server's own, where the server gave one."""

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
    return from_status(error.code().name, error.details())


def from_status(status: str, text: str) -> ClientError:
    return _BY_STATUS[status](text) if status in _BY_STATUS else ServerError(f"{status}: {text}")
