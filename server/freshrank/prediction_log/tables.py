"""The log's columns: from rows to Arrow tables."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute  # which `take` would import on first use, beside requests

from freshrank.files.prediction_log import OUTPUTS_KEY, column_names
from freshrank.prediction_log.rows import LogSetup, Row, SentKeys
from freshrank.prediction_log.tensor_columns import Column, PackedTensors, nested, nulls, numbers, offsets, texts
from freshrank.service.top_k import POSITIONS, SCORES, best_rows
from session_group.options import matches
from session_group.plan import Port
from session_group.tensors import Array, Layout, Shape, pack, unpack

Table: TypeAlias = Any  # a `pyarrow.Table`
_CACHED_LAYOUTS = 1024
_ADDED_OUTPUTS = Port(POSITIONS, "INT64", (-1,)), Port(SCORES, "FP64", (-1,))  # in every file, so that files agree


class _Layout(NamedTuple):
    form: bytes  # the names, datatypes and ranks. Rows of one form are converted together
    sizes: bytes  # of every axis of every tensor, as int64


@lru_cache(_CACHED_LAYOUTS)
def _layout(key: bytes | tuple[tuple[str, str, Shape], ...]) -> _Layout:
    entries = msgspec.msgpack.decode(key) if isinstance(key, bytes) else key
    form = msgspec.msgpack.encode([(name, datatype, len(shape)) for name, datatype, shape in entries])
    return _Layout(form, np.array([size for _, _, shape in entries for size in shape], np.int64).tobytes())


def tables_of(model: str, setup: LogSetup, rows: Sequence[Row]) -> list[Table]:
    """One table for each schema. There is only one where the model declares its ranks."""
    groups: dict[tuple[bytes, bytes], tuple[list[Row], list[bytes], list[bytes]]] = {}
    for row in rows:
        results = row.results if row.top is None else best_rows(row.top, row.results)
        layout_key, seen_data = _with_keys(row, row.keys) if row.keys else (row.layout_key, row.data)
        inputs, outputs = _layout(layout_key), _layout(tuple([tensor[:3] for tensor in results]))
        members, sizes, data = groups.setdefault((inputs.form, outputs.form), ([], [], []))
        members.append(row)
        sizes += inputs.sizes, outputs.sizes
        data += seen_data, *[tensor.data for tensor in results]
    tables: dict[Any, list[Table]] = {}
    for forms, (members, sizes, data) in groups.items():
        axes = np.frombuffer(b"".join(sizes), np.int64).reshape(len(members), -1)
        seen, told = _tensor_columns(setup, forms, axes, b"".join(data))
        input_names, output_names = column_names(list(seen), list(told))
        columns = _request_columns(model, members)
        columns.update(zip([*input_names, *output_names], [*seen.values(), *told.values()], strict=True))
        metadata = {OUTPUTS_KEY: msgspec.json.encode(output_names)}
        table = pa.Table.from_arrays(list(columns.values()), names=list(columns), metadata=metadata)
        tables.setdefault(table.schema, []).append(table)
    return list(map(pa.concat_tables, tables.values()))


def _with_keys(row: Row, keys: SentKeys) -> tuple[bytes, bytes]:
    """Numbers become INT64, so that all callers share a file."""
    sent = unpack(Layout.from_key(keys.layout_key), keys.data)
    kept = {name: sent[name] for name in sorted(keys.names.intersection(sent))}
    layout, data = pack({name: one if one.dtype.kind == "O" else one.astype(np.int64) for name, one in kept.items()})
    return Layout((*Layout.from_key(row.layout_key).entries, *layout.entries)).key, row.data + data


def _request_columns(model: str, rows: Sequence[Row]) -> dict[str, Column]:
    features = list(chain.from_iterable([row.feature_versions for row in rows]))
    microseconds = (np.array([row.time for row in rows]) * 1e6).astype(np.int64)
    return {
        "request_id": texts([row.request_id for row in rows]),
        "time": numbers(microseconds).view(pa.timestamp("us", "UTC")),
        "model": texts([model] * len(rows)),
        "version": numbers(np.array([row.version for row in rows], np.int64)),
        "feature_versions": pa.MapArray.from_arrays(
            numbers(offsets([len(row.feature_versions) for row in rows])),
            texts([key for key, _ in features]),
            numbers(np.array([version for _, version in features], np.int64)),
        ),
        "route": texts([row.route for row in rows]),
        "shadow": numbers(np.array([row.shadow for row in rows], np.bool_)),
    }


def _tensor_columns(
    setup: LogSetup, forms: tuple[bytes, bytes], axes: Array, data: bytes
) -> tuple[dict[str, Column], dict[str, Column]]:
    """The inputs and the outputs, in the model's order. Inputs get its types and ranks, whatever callers sent."""
    inputs, outputs = map(msgspec.msgpack.decode, forms)
    shapes = np.split(axes, list(accumulate(rank for _, _, rank in inputs + outputs))[:-1], axis=1)
    packed = PackedTensors([datatype for _, datatype, _ in inputs + outputs], shapes, data)
    ports = {port.name: port for port in setup.inputs}
    seen, told = {}, {}
    for position, (name, datatype, _) in enumerate(inputs):
        if not _is_excluded(setup, name):
            port = ports.get(name, Port(name, datatype, None))
            seen[name] = nested(packed.values(position, port.datatype), _as_declared(shapes[position], port.shape))
    for position, (name, datatype, _) in enumerate(outputs, len(inputs)):
        told[name] = nested(packed.values(position, datatype), shapes[position])
    kept = [port for port in setup.inputs if not _is_excluded(setup, port.name)]
    return _in_order(seen, kept, len(axes)), _in_order(told, [*setup.outputs, *_ADDED_OUTPUTS], len(axes))


def _is_excluded(setup: LogSetup, name: str) -> bool:
    return any(matches(name, pattern) for pattern in setup.settings.prediction_log_exclude)


def _as_declared(shapes: Array, declared: Shape | None) -> Array:
    """Callers may send [N] for [N, 1], the reverse, and a scalar for [1]."""
    if declared is None:
        return shapes
    rank = shapes.shape[1]
    if rank > len(declared) and (shapes[:, len(declared) :] == 1).all():
        return shapes[:, : len(declared)]
    if rank < len(declared) and set(declared[max(rank, 1) :]) <= {1}:
        return np.pad(shapes, ((0, 0), (0, len(declared) - rank)), constant_values=1)
    return shapes


def _in_order(columns: dict[str, Column], ports: Sequence[Port], count: int) -> dict[str, Column]:
    absent = (port for port in ports if port.name not in columns)
    filled = {port.name: nulls(count, port.datatype, 1 if port.shape is None else len(port.shape)) for port in absent}
    return dict.fromkeys(port.name for port in ports) | filled | columns
