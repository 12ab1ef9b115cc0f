"""Freshrank, an online model server for recommendation rankers.

The names in `__all__` are public. Every submodule is private unless the manual names it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from freshrank.checkpoints.errors import ConflictError
    from freshrank.checkpoints.publishing.feature_publisher import FeaturePublisher
    from freshrank.checkpoints.publishing.publisher import Publisher
    from freshrank.checkpoints.publishing.torch_publisher import TorchPublisher
    from freshrank.embedded import EmbeddedProcessor
    from freshrank.ingest.producer import KafkaProducer
    from session_group.errors import FreshrankError

__version__ = "0.1.0"
__all__ = [
    "ConflictError",
    "EmbeddedProcessor",
    "FeaturePublisher",
    "FreshrankError",
    "KafkaProducer",
    "Publisher",
    "TorchPublisher",
    "__version__",
]

# Imported on first use, so that gateways and the command line do not pay for them.
_HOMES = {
    "ConflictError": "freshrank.checkpoints.errors",
    "EmbeddedProcessor": "freshrank.embedded",
    "FeaturePublisher": "freshrank.checkpoints.publishing.feature_publisher",
    "FreshrankError": "session_group.errors",
    "KafkaProducer": "freshrank.ingest.producer",
    "Publisher": "freshrank.checkpoints.publishing.publisher",
    "TorchPublisher": "freshrank.checkpoints.publishing.torch_publisher",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
