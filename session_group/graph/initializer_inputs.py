"""Makes some of an export's initializers into inputs, for a model whose requests may replace them."""

from collections.abc import Iterable

import onnx

from session_group.graph.export import Export
from session_group.graph.graph import value_info
from session_group.plan import Port


def with_inputs(export: Export, ports: Iterable[Port]) -> Export:
    """A port that names no initializer is passed over."""
    if not (added := [port for port in ports if port.name in export.tensors]):
        return export
    model, tensors = onnx.ModelProto(), dict(export.tensors)
    model.CopyFrom(export.model)
    for port in added:
        shape = [None if size < 0 else size for size in port.shape or ()]
        model.graph.input.append(value_info(port.name, tensors.pop(port.name).dtype, shape))
    return Export(model, tensors, export.files)
