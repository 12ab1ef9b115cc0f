"""A model that is on this machine: its plan, the ids that it takes, and the export's own FP32 answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from freshrank.checkpoints.reading.repository import Base
from freshrank.checkpoints.storage.store import Store
from freshrank.config.model import parse_overrides
from freshrank.config.server import ServerSettings
from freshrank.files.requests import Arrays
from freshrank.loadgen.requests.generate import Recipe
from freshrank.processor.loading.builder import Builder, Setup
from freshrank.processor.loading.loader import Loader
from freshrank.processor.opening import open_newest
from session_group.delta import key_codes
from session_group.errors import InvalidRequestError, SettingsError
from session_group.execution.binding import Signature, broadcast
from session_group.execution.ids import padding_of
from session_group.graph.graph import Graph
from session_group.graph.initializer_inputs import with_inputs
from session_group.graph.lookups import Lookups
from session_group.graph.ports import with_free_outputs, with_tensor_outputs
from session_group.options import choice_for
from session_group.plan import Plan, Port
from session_group.planning.evaluate import Evaluator, Weights
from session_group.tensors import Array, pack, quote

_MAX_COLUMNS = 512


class Original:
    def __init__(self, name: str, path: str, store: Store | None, base: Base, setup: Setup, plan: Plan) -> None:
        self.name, self.path, self.store, self.base, self.setup, self.plan = name, path, store, base, setup, plan
        self.export = with_inputs(base.export, plan.inputs)
        self.keyed = {name: vocabulary for vocabulary in base.vocabularies.values() for name in vocabulary.inputs}
        kinds = {name: vocabulary.kind for name, vocabulary in self.keyed.items()}
        self.inputs = Signature(plan.inputs, kinds, batchable=False).inputs
        self._graph = with_free_outputs(with_tensor_outputs(Graph.of(self.export)))
        self.tables: dict[str, set[str]] = {}  # by input
        for site in Lookups(self._graph).sites:
            for source in site.inputs:
                self.tables.setdefault(source, set()).add(site.table)

    def answer(self, request: Arrays) -> Arrays | None:
        """None if the export refuses the request, or if a key has no row and the model's settings name no default."""
        numbered, settings = dict(request), self.setup.settings
        for name, (codes, rows) in self._key_rows.items():
            wanted = key_codes(request[name])
            places = np.searchsorted(codes, wanted)
            known = places < len(codes)
            known[known] = codes[places[known]] == wanted[known]
            padding = padding_of(name, self.keyed[name].kind, settings.padding_key, settings.padding_row)
            pads = np.isin(wanted, padding[:1])
            if not (known | pads).all() and choice_for(settings.unknown_ids, name, "error") != "default":
                return None
            numbered[name] = np.full(wanted.shape, choice_for(settings.default_row, name, 0), rows.dtype)
            numbered[name][known] = rows[places[known]]
            np.place(numbered[name], pads, padding[1:])
        rows_wanted = max((len(array) for array in numbered.values() if array.ndim), default=1)
        if self.plan.bags:
            return self._run(_with_bags_repeated(self.plan, numbered))
        if self.plan.unbatched:
            return self._run(broadcast(numbered, self.plan.aligned))
        padded = max(rows_wanted, self.plan.min_rows)
        answer = self._run({n: np.repeat(a, padded, 0) if len(a) == 1 else a for n, a in numbered.items()})
        return answer and {name: array[:rows_wanted] for name, array in answer.items()}

    def recipes(self, length: int | None) -> Iterator[list[Recipe]]:
        """Ways to draw requests, from the most varied to the safest."""
        if not self.plan.samples:
            raise SettingsError("no request that this model accepts could be generated; give some with --requests")
        examples = [sample.inputs.arrays() for sample in self.plan.samples]
        example = examples[0]
        alike = [one for one in examples if all(one[name].shape[1:] == example[name].shape[1:] for name in one)]
        plain = [self._plain(port, example, alike) for port in self.inputs]
        varied = [self._varied(port, recipe, example, length) for port, recipe in zip(self.inputs, plain, strict=True)]
        if self.plan.bags:
            offsets = {bag.offsets for bag in self.plan.bags}
            yield [replace(recipe, counting=recipe.name in offsets) for recipe in varied]
        if self.plan.unbatched:
            yield [replace(recipe, counting=True) if _may_be_offsets(recipe) else recipe for recipe in varied]
        yield varied
        if length is None:
            yield plain
            yield [replace(recipe, shape=example[recipe.name].shape) for recipe in plain]

    def table_use(self, requests: Sequence[Arrays]) -> tuple[int, int]:
        """About how many bytes of the tables these requests read, and the bytes of all the tables."""
        types, rows = self.export.types(), Counter[str]()
        for name, tables in self.tables.items():
            values = np.concatenate([request[name].ravel() for request in requests])
            distinct = len(set(values.tolist())) if values.dtype.kind == "O" else len(np.unique(values))
            rows.update(dict.fromkeys(tables, distinct))
        sizes = {table: int(np.prod(types[table].shape)) * types[table].dtype.itemsize for table in rows}
        shares = {table: min(1, rows[table] / max(1, types[table].shape[0])) for table in rows}
        return round(sum(sizes[table] * shares[table] for table in rows)), sum(sizes.values())

    def _plain(self, port: Port, example: Arrays, alike: Sequence[Arrays]) -> Recipe:
        array = example[port.name]
        free = array.ndim and (port.shape is None or port.shape[0] < 0)
        recipe = Recipe(port.name, port.datatype, (-1, *array.shape[1:]) if free else array.shape)
        if vocabulary := self.keyed.get(port.name):
            if not len(vocabulary.keys):
                raise SettingsError(f"input {quote(port.name)} has no keys yet; give requests with --requests")
            return replace(recipe, limits=np.array(len(vocabulary.keys)), keys=_as_text(vocabulary.keys))
        return replace(recipe, rows=_as_text(np.concatenate([np.atleast_1d(one[port.name]) for one in alike])))

    def _varied(self, port: Port, plain: Recipe, example: Arrays, length: int | None) -> Recipe:
        kind, recipe = example[port.name].dtype.kind, plain
        if plain.rows is not None and kind in "iuf":
            limits = self._limits(port, example)
            if limits.any() or kind == "f":
                recipe = replace(plain, rows=None, limits=limits if limits.any() else None)
        if length is None or not port.shape or -1 not in port.shape[1:]:
            return recipe
        shape = (recipe.shape[0], *(length if size < 0 else size for size in port.shape[1:]))
        rows = None if recipe.rows is None else np.resize(recipe.rows, (len(recipe.rows), *shape[1:]))
        return replace(recipe, shape=shape, rows=rows)

    def _limits(self, port: Port, example: Arrays) -> Array:
        """Found by asking the export, since offsets, slices and loops hide them. 0 where there is no limit."""
        array, types = example[port.name], self.export.types()
        exact = 2 ** np.finfo(array.dtype).nmant if array.dtype.kind == "f" else int(np.iinfo(array.dtype).max)
        beyond = min(exact, max((kind.shape[0] for kind in types.values() if kind.shape), default=1))
        hashed = max((types[table].shape[0] for table in self.tables.get(port.name, ())), default=0)

        def accepts(column: int | None, value: int) -> bool:
            changed = array.copy()
            changed[... if column is None else (..., column)] = value
            return self._run(example | {port.name: changed}) is not None

        def limit(column: int | None) -> int:
            if accepts(column, beyond):
                return 0 if array.dtype.kind == "f" else min(exact, hashed)
            good, bad = 0, beyond
            while bad - good > 1:
                middle = bad - 1 if bad == beyond else (good + bad) // 2
                good, bad = (middle, bad) if accepts(column, middle) else (good, middle)
            return bad

        columns = port.shape[-1] if port.shape and len(port.shape) > 1 else 0
        if 1 < columns <= _MAX_COLUMNS and not accepts(None, beyond):
            return np.array([limit(column) for column in range(columns)])
        return np.array(limit(None))

    def _run(self, arrays: Arrays) -> Arrays | None:
        try:
            return self._trial.run(self._signature.arrays(*pack(arrays)))
        except InvalidRequestError:
            return None

    @cached_property
    def _signature(self) -> Signature:
        return Signature(self.plan.inputs, {}, batchable=False)

    @cached_property
    def _trial(self) -> Evaluator:
        return Evaluator(self._graph, Weights(self.export))

    @cached_property
    def _key_rows(self) -> dict[str, tuple[Array, Array]]:
        codes = {name: key_codes(vocabulary.keys) for name, vocabulary in self.keyed.items()}
        return {name: (np.sort(codes[name]), self.keyed[name].rows[np.argsort(codes[name])]) for name in codes}


@contextmanager
def open_original(path: str, model: str | None, overrides: Sequence[str], scratch: Path) -> Iterator[Original]:
    settings = ServerSettings.from_flags()
    with (
        closing(Loader(settings.cache_dir)) as loader,
        open_newest(path, model, Builder(loader, parse_overrides(overrides), settings), scratch) as opened,
    ):
        loader.close()
        yield Original(*opened)


def _with_bags_repeated(plan: Plan, request: Arrays) -> Arrays:
    """With a lone bag, or any other one-row input, repeated for each candidate."""
    counts = {bag.offsets: len(request[bag.offsets]) - bag.last_offset for bag in plan.bags}
    ragged = {name for bag in plan.bags for name in (bag.ids, bag.offsets, bag.scales)}
    plain = {name: array for name, array in request.items() if name not in ragged}
    rows = max(*counts.values(), *map(len, plain.values()), 1)
    repeated = request | {name: np.repeat(array, rows, 0) for name, array in plain.items() if len(array) == 1}
    for bag in (bag for bag in plan.bags if counts[bag.offsets] == 1):
        repeated.update((name, np.tile(request[name], rows)) for name in (bag.ids, bag.scales) if name)
        repeated[bag.offsets] = np.arange(rows + bag.last_offset) * len(request[bag.ids])
    return repeated


def _may_be_offsets(recipe: Recipe) -> bool:
    return recipe.shape == (-1,) and recipe.rows is not None and recipe.rows.dtype.kind in "iu"


def _as_text(array: Array) -> Array:
    if array.dtype.kind not in "OS":
        return array
    items = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
    return np.array(items, object).reshape(array.shape)
