"""A session group as a `config.pbtxt` presents it: with its shapes, its optional inputs and its queue."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import msgspec

from freshrank.config.triton.reading import TritonModel
from freshrank.config.triton.tensors import Reshape, agree, find_reshapes, moved, with_batch_axis
from session_group.errors import SettingsError
from session_group.graph.export import Export
from session_group.group import SessionGroup, Source
from session_group.options import GroupOptions
from session_group.plan import Plan, Port
from session_group.request import Request, Sink
from session_group.tables.version import Version
from session_group.tensors import Array, Entry, Layout, Tensor, datatype_of, quote

_CACHED_LAYOUTS = 1024
_MAX_CACHED_KEY_BYTES = 2**14


def input_defaults(triton: TritonModel | None, export: Export) -> dict[str, Array]:
    """The initializers that the file names as inputs. A request may send a value in place of each."""
    if not triton:
        return {}
    defaults = {name: export.array(name).copy() for name in triton.inputs if name in export.tensors}
    if defaults and triton.max_batch_size:
        name = quote(next(iter(defaults)))
        raise SettingsError(f"config.pbtxt: input {name} is an initializer, with no batch axis; set max_batch_size: 0")
    return defaults


def default_ports(triton: TritonModel | None, export: Export) -> tuple[Port, ...]:
    """How the planner is to declare those inputs."""
    ports = []
    for name, array in input_defaults(triton, export).items():
        assert triton
        shape = triton.inputs[name].reshape or triton.inputs[name].shape or ()
        ports.append(Port(name, datatype_of(array), shape if agree(shape, array.shape) else array.shape))
    return tuple(ports)


class TritonGroup(SessionGroup):
    """Inputs may still be sent in the export's own shapes."""

    def __init__(self, source: Source, options: GroupOptions, triton: TritonModel, defaults: dict[str, Array]) -> None:
        plan, self.labels, self.optional_inputs = source.plan, triton.labels, frozenset(defaults)
        outputs, declared = _with_ranks(plan), triton.outputs
        if (size := triton.max_batch_size) is None:
            ports = (*plan.inputs, *(plan.outputs if plan.unbatched else outputs))
            has_axis = all(port.shape and port.shape[0] == -1 for port in ports)
            size = options.max_batch_rows if has_axis else 0
            declared = with_batch_axis(declared, outputs) if has_axis else declared
        self.max_batch_size = size
        keyed = {name for vocabulary in source.vocabularies.values() for name in vocabulary.inputs}
        inputs = {name: one._replace(datatype="") if name in keyed else one for name, one in triton.inputs.items()}
        self._inputs = find_reshapes("input", inputs, plan.inputs, size > 0)
        self._outputs = find_reshapes("output", declared, outputs, size > 0)
        self.differences = _differences(triton, plan.outputs, defaults)

        moving = {name: one for name, one in self._inputs.items() if one.wire != one.export}
        tensors = [Tensor.of(name, array) for name, array in defaults.items()]
        self._adapts = bool(moving or defaults)
        self._adapted = lru_cache(_CACHED_LAYOUTS)(partial(_adapted, moving, tensors))
        self._moving_outputs = tuple((name, one) for name, one in self._outputs.items() if one.wire != one.export)
        # A delta that changes a default must be loaded whole, since this group holds a copy.
        plan = msgspec.structs.replace(plan, baked=plan.baked.union(defaults))
        super().__init__(replace(source, plan=plan), options)
        self._batcher.rules = triton.queue_rules

    @property
    def inputs(self) -> tuple[Port, ...]:
        return _wire_ports(super().inputs, self._inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return _wire_ports(super().outputs, self._outputs)

    def check_layout(self, layout_key: bytes) -> None:
        super().check_layout(self._adapted.__wrapped__(layout_key)[0])

    def submit(self, request: Request, version: Version | None = None) -> None:
        if self._adapts:
            key = request.layout_key
            adapt = self._adapted if len(key) <= _MAX_CACHED_KEY_BYTES else self._adapted.__wrapped__
            request.layout_key, filled = adapt(key)
            if filled:
                request.data = b"".join((request.data, *filled))
        if self._moving_outputs:
            request.sink = _ReshapingSink(request.sink, self._moving_outputs)
        super().submit(request, version)

    def submit_all(self, requests: Sequence[Request], version: Version) -> list[Request]:
        return list(requests) if self._adapts or self._moving_outputs else super().submit_all(requests, version)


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
                    request.results[position] = tensor._replace(shape=moved(tensor.shape, reshape.export, reshape.wire))
        self.sink(requests)


def _adapted(reshapes: Mapping[str, Reshape], defaults: list[Tensor], key: bytes) -> tuple[bytes, list[bytes]]:
    """The layout as the export takes it, and the bytes of the defaults that were added to it."""
    entries = [
        entry._replace(shape=moved(entry.shape, *reshapes[entry.name])) if entry.name in reshapes else entry
        for entry in Layout.from_key(key).entries
    ]
    sent = {entry.name for entry in entries}
    added = [tensor for tensor in defaults if tensor.name not in sent]
    return Layout([*entries, *(Entry(*tensor[:3]) for tensor in added)]).key, [tensor.data for tensor in added]


def _with_ranks(plan: Plan) -> tuple[Port, ...]:
    """The outputs. One whose shape is not declared gets the rank, and the later axes of size 1, of a sample."""
    entries = Layout.from_key(plan.samples[0].outputs.layout_key).entries if plan.samples else ()
    seen = {one.name: tuple(1 if axis and n == 1 else -1 for axis, n in enumerate(one.shape)) for one in entries}
    return tuple(Port(p.name, p.datatype, seen.get(p.name)) if p.shape is None else p for p in plan.outputs)


def _wire_ports(ports: tuple[Port, ...], reshapes: Mapping[str, Reshape]) -> tuple[Port, ...]:
    return tuple(Port(p.name, p.datatype, reshapes[p.name].wire) if p.name in reshapes else p for p in ports)


def _differences(triton: TritonModel, outputs: tuple[Port, ...], defaults: Mapping[str, Array]) -> list[str]:
    """What callers may notice, for the log."""
    unlisted = [port.name for port in outputs if triton.outputs and port.name not in triton.outputs]
    needed = [name for name, one in triton.inputs.items() if one.optional and name not in defaults]
    return [
        *(f"output {quote(name)} is not in config.pbtxt, and unlike in Triton it is returned" for name in unlisted),
        *(f"input {quote(name)} is optional in config.pbtxt, but the export has no default for it" for name in needed),
    ]
