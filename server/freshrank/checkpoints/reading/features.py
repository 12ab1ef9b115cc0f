"""Reads what a model's folder says about inputs and feature columns, without reading any table."""

from contextlib import suppress

import onnx
from google.protobuf.message import DecodeError

from freshrank.checkpoints.errors import CheckpointError, MissingError
from freshrank.checkpoints.format.features import FEATURES, feature_schema, set_folder
from freshrank.checkpoints.format.snapshot import MODEL, SNAPSHOTS, VOCABULARIES, read_key_kinds
from freshrank.checkpoints.reading.listing import Listing
from freshrank.checkpoints.reading.repository import DAMAGE, ModelFolder
from freshrank.checkpoints.storage.local import file_errors
from freshrank.checkpoints.storage.store import Store, View
from session_group.features.schema import FeatureSchema
from session_group.graph.ports import port as port_of
from session_group.graph.scan import read_skeleton
from session_group.plan import Port


def set_store(model: Store, key: str) -> Store:
    return model.child(f"{FEATURES}/{set_folder(key)}")


def set_names(view: View) -> list[str]:
    """The folders of a model's feature sets, given a view of the model's own."""
    return sorted(name for name in view.names(FEATURES) if view.names(f"{FEATURES}/{name}") and name[0] != ".")


def read_schemas(store: Store) -> list[FeatureSchema]:
    """The columns of each of a model's feature sets that can be read."""
    found = [read_schema(ModelFolder(store.child(f"{FEATURES}/{name}"))) for name in set_names(store.view())]
    return [schema for schema in found if schema]


def read_schema(folder: ModelFolder) -> FeatureSchema | None:
    """None unless the folder is a feature set's."""
    newest = folder.read(lambda listing: _newest_graph(folder, listing, listing.commits))
    return newest and feature_schema(newest[0])


def read_inputs(store: Store) -> dict[str, Port] | None:
    """The inputs of a model's newest version, as callers send them. None if it has no version that can be read."""
    folder = ModelFolder(store)
    if not (newest := folder.read(lambda listing: _newest_graph(folder, listing, set(listing.versions)))):
        return None
    graph, kinds = newest[0].graph, newest[1]
    weights = {tensor.name for tensor in graph.initializer}
    ports = [port_of(value, "input") for value in graph.input if value.name not in weights]
    types = {name: "BYTES" if kind == "string" else "INT64" for name, kind in kinds.items()}
    return {port.name: Port(port.name, types.get(port.name, port.datatype), port.shape) for port in ports}


def _newest_graph(
    folder: ModelFolder, listing: Listing, versions: set[int]
) -> tuple[onnx.ModelProto, dict[str, str]] | None:
    """The export without its weights, and the kind of key that each keyed input takes."""
    for version in sorted(versions, reverse=True):
        with suppress(*DAMAGE, MissingError):
            chain = None if version in listing.dropped else folder.chain(listing, version)
            base = chain.base if chain else version
            if not chain or base in listing.dropped:
                return _graph(folder.store, f"{listing.dropped[base]}/{listing.export_name(base)}"), {}
            snapshot = f"{SNAPSHOTS}/{chain.base_id}"
            keyed = listing.view.stat(f"{snapshot}/{VOCABULARIES}")
            kinds = read_key_kinds(folder.store.child(snapshot)) if keyed else {}
            return _graph(folder.store, f"{snapshot}/{MODEL}"), kinds
    return None


def _graph(store: Store, name: str) -> onnx.ModelProto:
    try:
        if store.local_path is None:
            return onnx.ModelProto.FromString(store.read(name))
        with file_errors(store.local_path / name), (store.local_path / name).open("rb") as file:
            return onnx.ModelProto.FromString(read_skeleton(file)[0])
    except (ValueError, DecodeError) as error:
        raise CheckpointError(f"{store}/{name} is not a whole ONNX model: {error}") from error
