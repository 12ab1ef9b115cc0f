"""A dense graph for one set of shapes."""

from collections.abc import Mapping

import onnx

from session_group.backends.device import DeviceTensor


def with_fixed_shapes(model: bytes, inputs: Mapping[str, DeviceTensor]) -> bytes:
    fixed = onnx.ModelProto.FromString(model)
    del fixed.graph.value_info[:]  # they name the free axes
    for value in fixed.graph.input:
        kind = value.type.tensor_type.elem_type
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, kind, inputs[value.name].shape))
    return fixed.SerializeToString()
