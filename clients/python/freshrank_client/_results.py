"""What calls return."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]


class Prediction(Mapping[str, Array]):
    """A model's outputs by name. `version` is the version that answered, and under a route `served_by` is its model.

    `feature_versions` has, by key, the version of each feature set that inputs were filled from. `request_id`
    names the request in the prediction log, and may be empty if the model has none.
    """

    __slots__ = ("_outputs", "feature_versions", "request_id", "served_by", "version")

    def __init__(self, outputs: dict[str, Array], version: int, served_by: str | None = None) -> None:
        self._outputs = outputs
        self.version = version
        self.served_by = served_by
        self.feature_versions: dict[str, int] = {}
        self.request_id = ""

    def __getitem__(self, name: str) -> Array:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"Prediction({self._outputs!r}, {self._origin()})"

    def _origin(self) -> str:
        return f"version={self.version}" + (f", served_by={self.served_by!r}" if self.served_by else "")


class Ranking(Prediction):
    """The best candidates, best first: their `positions` in the request, their `scores`, and their rows by output."""

    __slots__ = ("positions", "scores")

    def __init__(
        self, outputs: dict[str, Array], version: int, positions: Array, scores: Array, served_by: str | None = None
    ) -> None:
        super().__init__(outputs, version, served_by)
        self.positions = positions
        self.scores = scores

    def __repr__(self) -> str:
        return f"Ranking(positions={self.positions!r}, scores={self.scores!r}, {self._origin()})"


class Recommendation(Prediction):
    """The best items of a catalogue, best first: their `item_keys`, their `scores`, and their rows by output."""

    __slots__ = ("item_keys", "scores")

    def __init__(
        self, outputs: dict[str, Array], version: int, item_keys: Array, scores: Array, served_by: str | None = None
    ) -> None:
        super().__init__(outputs, version, served_by)
        self.item_keys = item_keys
        self.scores = scores

    def __repr__(self) -> str:
        return f"Recommendation(item_keys={self.item_keys!r}, scores={self.scores!r}, {self._origin()})"


@dataclass(frozen=True)
class TensorMetadata:
    name: str
    datatype: str
    shape: tuple[int, ...]  # -1 for a free size


@dataclass(frozen=True)
class ModelMetadata:
    name: str
    versions: tuple[int, ...]  # those that can be asked for, oldest first
    platform: str
    inputs: tuple[TensorMetadata, ...]
    outputs: tuple[TensorMetadata, ...]
    optional_inputs: tuple[str, ...] = ()  # those that may be left out, since the server holds features
