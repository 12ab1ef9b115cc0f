"""Exports a PyTorch module's graph with every parameter and buffer left as it is, under its own name.

Exporters fold, transpose, merge and rename constant weights. They can do none of that to an input, so the weights are
inputs while the graph is made. No table is copied or serialised on the way.
"""

import inspect
import io
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from session_group.errors import ModelError, SettingsError
from session_group.graph.export import Export, read_export
from session_group.graph.graph import reads
from session_group.tensors import quote

_INNER = "freshrank_model"
_OPSET = 18


def state_of(model: Any) -> dict[str, Any]:
    """Parameters and buffers. One that has several names is listed under the first."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def export_graph(
    model: Any,
    inputs: Mapping[str, Any],
    output_names: Sequence[str] | None,
    dynamic_axes: Mapping[str, Sequence[int]],
    dynamo: bool,
) -> tuple[Export, list[str]]:
    """The export without the module's state, and the names in `state_of` that it needs as initializers."""
    for name in dynamic_axes:
        if name not in inputs:
            raise SettingsError(f"dynamic_axes names {quote(name)}, which is not among the example inputs")
    for name, tensor in state_of(model).items():
        if "bfloat16" in str(tensor.dtype):
            raise ModelError(f"parameter {quote(name)} is bfloat16, which cannot be served; keep it in float32")
    axes = {name: list(dynamic_axes.get(name, [0] if value.ndim else [])) for name, value in inputs.items()}
    modes = {module: module.training for module in model.modules()}
    try:
        wrapper = _wrap(model, list(inputs)).eval()
        names = list(output_names or _output_names(wrapper, inputs))
        proto = (_with_dynamo if dynamo else _with_tracing)(wrapper, inputs, names, axes)
    except (RuntimeError, TypeError, KeyError, ValueError) as error:
        raise ModelError(f"PyTorch cannot export the model (dynamo={not dynamo} may): {error}") from error
    finally:
        for module, training in modes.items():
            module.training = training
    needed = _name_state(proto, model, inputs)
    with tempfile.TemporaryDirectory(prefix="freshrank-") as folder:
        (path := Path(folder) / "graph.onnx").write_bytes(proto.SerializeToString())
        export = read_export(path)
        return Export(export.model, {name: export.array(name).copy() for name in export.tensors}, ()), needed


def _wrap(model: Any, names: list[str]) -> Any:
    """A module that takes the inputs in order and passes them on as the model wants: by name, as a dict or in order."""
    import torch

    parameters = inspect.signature(model.forward).parameters
    required = [each for each in parameters.values() if each.default is each.empty and each.kind != each.VAR_KEYWORD]
    by_name = all(name in parameters for name in names) or not required
    as_dict = len(required) == 1 and required[0].kind != required[0].VAR_POSITIONAL

    def forward(self: Any, *tensors: Any) -> Any:
        inner, named = getattr(self, _INNER), dict(zip(names, tensors, strict=True))
        return inner(**named) if by_name else inner(named) if as_dict else inner(*tensors)

    wrapper = type("Served", (torch.nn.Module,), {"forward": forward})()
    wrapper.add_module(_INNER, model)
    return wrapper


def _output_names(wrapper: Any, inputs: Mapping[str, Any]) -> list[str]:
    import torch

    with torch.no_grad():
        result = wrapper(*inputs.values())
    if isinstance(result, Mapping):
        return list(result)
    return ["score"] if torch.is_tensor(result) else [f"output_{place}" for place in range(len(result))]


def _with_dynamo(wrapper: Any, inputs: Mapping[str, Any], outputs: list[str], axes: Mapping[str, list[int]]) -> Any:
    import torch

    shapes = tuple(dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in inputs)
    program = torch.onnx.export(
        wrapper,
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=(shapes,),
        opset_version=_OPSET,
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    graph = program.model.graph
    for name in [name for name in graph.initializers if _state_name(name, getattr(wrapper, _INNER))]:
        value = graph.initializers.pop(name)
        value.const_value = None
        graph.inputs.append(value)
    program.optimize()
    return program.model_proto


def _with_tracing(wrapper: Any, inputs: Mapping[str, Any], outputs: list[str], axes: Mapping[str, list[int]]) -> Any:
    import torch

    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            wrapper,
            tuple(inputs.values()),
            file,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: {axis: f"{name}_{axis}" for axis in axes[name]} for name in inputs},
            opset_version=_OPSET,
            dynamo=False,
            export_params=False,
            keep_initializers_as_inputs=True,  # or parameters that are equal for now would be merged
            do_constant_folding=False,
        )
    return onnx.ModelProto.FromString(file.getvalue())


def _state_name(exported: str, model: Any) -> str | None:
    """The name in `state_of` of an exported value, if it is part of the module's state."""
    every = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    tensor = every.get(exported.removeprefix(f"{_INNER}."))
    return next((name for name, other in state_of(model).items() if other is tensor), None)


def _name_state(proto: onnx.ModelProto, model: Any, inputs: Mapping[str, Any]) -> list[str]:
    """Takes the state out of the graph's inputs and gives it the module's names."""
    graph = proto.graph
    used = {name for node in graph.node for name in reads(node)} | {value.name for value in graph.output}
    taken = {*inputs, *(name for node in graph.node for name in node.output)}
    names = {}
    for value in graph.input:
        if value.name not in inputs and value.name in used:
            if (name := _state_name(value.name, model)) is None:
                raise ModelError(f"the export needs {quote(value.name)}, which is no parameter or buffer of the model")
            names[value.name] = name
            if name in taken and name != value.name:
                raise ModelError(f"parameter {quote(name)} has the name of an input, output or operation; rename it")
    kept = [value for value in graph.input if value.name in inputs]
    graph.ClearField("input")
    graph.input.extend(kept)
    graphs = [graph]
    while graphs:
        for node in graphs.pop().node:
            node.input[:] = [names.get(name, name) for name in node.input]
            graphs.extend(entry.g for entry in node.attribute if entry.HasField("g"))
    return list(dict.fromkeys(names.values()))
