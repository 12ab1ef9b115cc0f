"""The Python client of Freshrank: NumPy arrays in and out, over gRPC. The names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from freshrank_client._errors import (
    AuthenticationError,
    ClientError,
    ConfigurationError,
    DeadlineExceededError,
    InvalidRequestError,
    NotFoundError,
    ServerError,
    TooLargeError,
    UnavailableError,
)
from freshrank_client._results import ModelMetadata, Prediction, Ranking, Recommendation, TensorMetadata

if TYPE_CHECKING:
    from freshrank_client._client import AsyncClient, Client
    from freshrank_client._targets import Tls
else:
    # These need grpcio, so they are imported on first use: the server shares this package's messages without it.
    _MODULES = {"AsyncClient": "_client", "Client": "_client", "Tls": "_targets"}

    def __getattr__(name: str) -> type:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})


__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Client",
    "ClientError",
    "ConfigurationError",
    "DeadlineExceededError",
    "InvalidRequestError",
    "ModelMetadata",
    "NotFoundError",
    "Prediction",
    "Ranking",
    "Recommendation",
    "ServerError",
    "TensorMetadata",
    "Tls",
    "TooLargeError",
    "UnavailableError",
]
