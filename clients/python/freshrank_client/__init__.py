"""The Python client of Freshrank: NumPy arrays in and out, over gRPC. The names in `__all__` are public."""

from freshrank_client._client import Client
from freshrank_client._errors import (
    ClientError,
    DeadlineExceededError,
    InvalidRequestError,
    NotFoundError,
    ServerError,
    TooLargeError,
    UnavailableError,
)
from freshrank_client._results import ModelMetadata, Prediction, TensorMetadata

__all__ = [
    "Client",
    "ClientError",
    "DeadlineExceededError",
    "InvalidRequestError",
    "ModelMetadata",
    "NotFoundError",
    "Prediction",
    "ServerError",
    "TensorMetadata",
    "TooLargeError",
    "UnavailableError",
]
