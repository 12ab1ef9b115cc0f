"""A feature set is stored as a model is: an export with one keyed table for each column, which it only looks up.

So its commits, snapshots, rollbacks and compaction are a model's. The export's metadata describes the columns.
"""

from collections.abc import Mapping
from urllib.parse import quote as escape

import msgspec
import onnx
from onnx import TensorProto, helper

from freshrank.checkpoints.errors import CheckpointError
from session_group.delta import TensorType
from session_group.errors import SettingsError
from session_group.features.schema import Column, FeatureSchema
from session_group.graph.export import Export
from session_group.tensors import DTYPES, Array, quote

FEATURES = "features"  # the folder of a model's sets
_PROPERTY = "freshrank.features"
_MAX_NAME_BYTES = 200


def set_folder(key: str) -> str:
    """The name of a set's folder: its key input's, with any character that a path cannot hold escaped."""
    name = escape(key, safe=" :+=@", errors="replace")
    if not name or name.startswith(".") or len(name) > _MAX_NAME_BYTES:
        raise SettingsError(
            f"key {quote(key)} must be an input's name of 1 to {_MAX_NAME_BYTES} bytes that does not start with a dot"
        )
    return name


def feature_export(schema: FeatureSchema, tables: Mapping[str, Array]) -> Export:
    nodes = [helper.make_node("Gather", [one.table, schema.key], [f"value/{one.name}"]) for one in schema.columns]
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    key = helper.make_tensor_value_info(schema.key, TensorProto.INT64, ["keys"])
    graph = helper.make_graph(nodes, FEATURES, [key], outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {_PROPERTY: msgspec.json.encode(schema).decode()})
    return Export(model, dict(tables), ())


def feature_schema(model: onnx.ModelProto, types: Mapping[str, TensorType] | None = None) -> FeatureSchema | None:
    """None for an ordinary model. With `types`, the description is checked against the export's tables."""
    text = next((entry.value for entry in model.metadata_props if entry.key == _PROPERTY), None)
    if text is None:
        return None
    try:
        schema = msgspec.json.decode(text, type=FeatureSchema)
    except msgspec.DecodeError as error:
        raise CheckpointError(f"the description of the feature columns is malformed: {error}") from error
    sound = bool(schema.columns) and all(map(_is_sound, schema.columns))
    if sound and types is not None:
        rows = max((kind.shape[0] for kind in types.values() if kind.shape), default=0)
        sound = rows > 0 and types == {column.table: column.table_type(rows) for column in schema.columns}
    if not sound:
        raise CheckpointError("the description of the feature columns does not fit their tables")
    return schema


def _is_sound(column: Column) -> bool:
    return column.datatype in DTYPES and min((*column.shape, column.text_bytes if column.is_text else 1)) > 0
