"""Decides which of a model's feature sets holds its items, which is what the planner needs to find the item's side."""

from collections.abc import Mapping, Sequence

from freshrank.config.model import ModelSettings
from freshrank.files.requests import Arrays
from session_group.execution.binding import Signature
from session_group.features.fills import find_fills
from session_group.features.schema import FeatureSchema
from session_group.graph.export import Export
from session_group.graph.ports import port
from session_group.options import matches


def find_item_inputs(
    export: Export,
    key_kinds: Mapping[str, str],
    schemas: Sequence[FeatureSchema],
    settings: ModelSettings,
    warmup: Sequence[Arrays],
) -> tuple[str, tuple[str, ...]]:
    """The key of the set that gives the most inputs for each candidate, and those inputs. The key is "" if none does.

    A wrong choice costs only speed. Where nothing says which inputs are the user's, a key's name has to.
    """
    declared = [port(value, "input") for value in export.model.graph.input]
    ports = Signature(declared, key_kinds, batchable=False).inputs
    fills, names = find_fills(ports, schemas, settings.feature_inputs), {one.name for one in ports}
    ranking = [request for request in warmup if any(array.shape[:1] > (1,) for array in request.values())]

    def is_users(name: str) -> bool:
        if settings.shared_inputs is not None:
            return any(matches(name, pattern) for pattern in settings.shared_inputs)
        rows = {request[name].shape[:1] for request in ranking if name in request}
        return rows == {(1,)} if rows else "user" in name.lower()

    found = [("", tuple[str, ...]())]
    for key in (schema.key for schema in schemas if not is_users(schema.key)):
        own = {key}
        for name, fill in fills.items():
            own.update([name] * (fill.by in own))
        if inputs := tuple(sorted(own & names)):
            found.append((key, inputs))
    return max(found, key=lambda one: len(one[1]))
