"""Triton's `reshape`: tensors that callers see in another shape than the export has. No bytes move."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

from session_group.group import SessionGroup, Source
from session_group.options import GroupOptions
from session_group.plan import Port
from session_group.request import Request, Sink
from session_group.tables.version import Version
from session_group.tensors import Layout, Shape

_CACHED_LAYOUTS = 1024
_MAX_CACHED_KEY_BYTES = 2**14


class Reshape(NamedTuple):
    """Free sizes, written -1, pass from one to the other in order."""

    wire: Shape
    export: Shape

    @property
    def keeps_size(self) -> bool:
        return self.wire.count(-1) == self.export.count(-1) and math.prod(self.wire) == math.prod(self.export)


@dataclass(frozen=True)
class Reshapes:
    inputs: Mapping[str, Reshape] = field(default_factory=dict)
    outputs: Mapping[str, Reshape] = field(default_factory=dict)


class ReshapingGroup(SessionGroup):
    """Inputs may still be sent in the export's own shapes."""

    def __init__(self, source: Source, options: GroupOptions, reshapes: Reshapes) -> None:
        self._reshapes, self._reshaped_outputs = reshapes, tuple(reshapes.outputs.items())
        self._export_key = lru_cache(_CACHED_LAYOUTS)(partial(_export_key, reshapes.inputs))
        super().__init__(source, options)

    @property
    def inputs(self) -> tuple[Port, ...]:
        return _wire_ports(super().inputs, self._reshapes.inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return _wire_ports(super().outputs, self._reshapes.outputs)

    def check_layout(self, layout_key: bytes) -> None:
        super().check_layout(self._export_key.__wrapped__(layout_key))

    def submit(self, request: Request, version: Version | None = None) -> None:
        key = request.layout_key
        request.layout_key = (self._export_key if len(key) <= _MAX_CACHED_KEY_BYTES else self._export_key.__wrapped__)(
            key
        )
        if self._reshaped_outputs:
            request.sink = _ReshapingSink(request.sink, self._reshaped_outputs)
        super().submit(request, version)


@dataclass(frozen=True, slots=True)
class _ReshapingSink:
    """Equal for requests whose own sinks are, so that a batch is still handed back in one call."""

    sink: Sink
    outputs: tuple[tuple[str, Reshape], ...]

    def __call__(self, requests: list[Request]) -> None:
        reshapes = dict(self.outputs)
        for request in requests:
            for position, tensor in enumerate(request.results):
                if reshape := reshapes.get(tensor.name):
                    request.results[position] = tensor._replace(
                        shape=_moved(tensor.shape, reshape.export, reshape.wire)
                    )
        self.sink(requests)


def _export_key(reshapes: Mapping[str, Reshape], key: bytes) -> bytes:
    return Layout(
        entry._replace(shape=_moved(entry.shape, *reshapes[entry.name])) if entry.name in reshapes else entry
        for entry in Layout.from_key(key).entries
    ).key


def _moved(shape: Shape, source: Shape, target: Shape) -> Shape:
    """A shape that does not fit `source` is left as it is."""
    if len(shape) != len(source) or any(want not in (-1, size) for size, want in zip(shape, source, strict=True)):
        return shape
    free = iter([size for size, want in zip(shape, source, strict=True) if want == -1])
    return tuple(next(free) if size == -1 else size for size in target)


def _wire_ports(ports: tuple[Port, ...], reshapes: Mapping[str, Reshape]) -> tuple[Port, ...]:
    return tuple(Port(p.name, p.datatype, reshapes[p.name].wire) if p.name in reshapes else p for p in ports)
