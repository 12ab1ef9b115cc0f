"""The Python client of Freshrank: NumPy arrays in and out, over gRPC. The names in `__all__` are public."""

from freshrank_client._client import AsyncClient, Client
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
from freshrank_client._results import ModelMetadata, Prediction, Ranking, TensorMetadata
from freshrank_client._targets import Tls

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
    "ServerError",
    "TensorMetadata",
    "Tls",
    "TooLargeError",
    "UnavailableError",
]
