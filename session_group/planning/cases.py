"""The requests that judge low precision. They hold nothing that depends on the version which is being planned."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from session_group.accuracy.judged_rows import BAG_IDS, BAG_PRESENT, BAG_SCALES
from session_group.errors import InvalidRequestError, SettingsError
from session_group.execution.binding import Signature
from session_group.plan import OWNER, USER_PREFIX, Bag, Brief, Case, Packed
from session_group.planning.evaluate import Evaluator
from session_group.planning.original import OriginalModel
from session_group.planning.samples import Arrays, Batch, Generator
from session_group.tensors import Array

# The gate runs again after updates, so it is kept small; an AUC needs more rows than a mean.
_JUDGED_ROWS, _LABELLED_ROWS = 1024, 32768
CALIBRATION_REQUESTS = 32  # the fewest; each is one row for a layer on the user's side
_GENERATED_COUNTS, _UNBATCHED_COUNTS = (16,) * 32, ((7,), (16,), (48,))
_GENERATED_IDS = 1024  # generated requests read at most so many of a table's first rows
_CASE_BYTES = 2**19  # requests are joined up to this size of their inputs, once broadcast


class Cases(NamedTuple):
    """See `GateSpec`, whose fields these are."""

    cases: tuple[Case, ...]
    requests: int
    keyed: dict[str, str]
    keys: Packed
    key_rows: Packed
    resampled_at: dict[str, int]


def make_cases(model: OriginalModel, shared: Sequence[str], brief: Brief) -> Cases:
    """From the warm-up requests, or else from generated ones."""
    bags, whole = model.form.bags, model.probed.unbatched is not None
    shared = [name + end for name in shared for end in _endings(name, bags)]
    requests, keys, key_rows = _numbered_requests(model, brief)
    given = list[tuple[Batch, Array | None]]()
    rows, most_rows = 0, _LABELLED_ROWS if brief.labels else _JUDGED_ROWS
    for number, request in enumerate(requests):
        arrays = _row_form(model, request)
        batch = Batch(arrays, ()) if whole else Batch.of(arrays, shared)
        labels = brief.labels[number].arrays()[""] if brief.labels else None
        if labels is not None and not whole and len(labels) != sum(batch.counts):
            raise SettingsError(f"warm-up request {number + 1} has {sum(batch.counts)} rows and {len(labels)} labels")
        wanted = rows < most_rows or (brief.calibrated and len(given) < CALIBRATION_REQUESTS)
        if wanted and (whole or sum(batch.counts) >= model.probed.min_rows):
            given.append((batch, None if labels is None else labels.reshape(len(labels), -1)))
            rows += sum(batch.counts) or max((len(array) for array in arrays.values() if array.ndim), default=1)
    if not given:
        batches, resampled_at = _generated(model)
        cases = tuple(_case(batch, None, shared) for batch in batches)
        return Cases(cases, len(cases), {}, Packed.of({}), Packed.of({}), resampled_at)
    sources = {name: name for name in keys} | {bag.name + BAG_IDS: bag.ids for bag in bags if bag.ids in keys}
    keyed = {USER_PREFIX * (name in shared) + name: source for name, source in sources.items()}
    cases = tuple(_case(*pair, shared) for pair in (given if whole else _joined(given)))
    return Cases(cases, len(given), keyed, Packed.of(keys), Packed.of(key_rows), {})


def _endings(name: str, bags: Sequence[Bag]) -> Sequence[str]:
    return (BAG_IDS, BAG_SCALES, BAG_PRESENT) if any(bag.name == name for bag in bags) else ("",)


def _case(batch: Batch, labels: Array | None, shared: Sequence[str]) -> Case:
    owner = {OWNER: np.repeat(np.arange(len(batch.counts)), batch.counts)} if batch.counts else {}
    values = {name: array for name, array in batch.feeds(shared).items() if name not in shared} | owner
    return Case(Packed.of(values), None if labels is None else Packed.of({"": labels}))


def _numbered_requests(model: OriginalModel, brief: Brief) -> tuple[list[Arrays], Arrays, Arrays]:
    """The warm-up requests, in which a key is its place among an input's sorted keys; those keys; and their rows."""
    signature = Signature(model.inputs, {}, batchable=False)
    requests = [signature.arrays(example.layout_key, example.data) for example in brief.examples]
    given, keys, key_rows = [packed.arrays() for packed in brief.example_keys], {}, {}
    for name in brief.keyed_inputs:
        if given and all(name in request for request in given):
            codes, firsts = np.unique(np.concatenate([one[name].ravel() for one in given]), return_index=True)
            if len(codes):
                keys[name], key_rows[name] = codes, np.concatenate([one[name].ravel() for one in requests])[firsts]
                for request, own in zip(requests, given, strict=True):
                    places = np.searchsorted(codes, own[name]).reshape(request[name].shape)
                    request[name] = places.astype(request[name].dtype)
    return requests, keys, key_rows


def _row_form(model: OriginalModel, request: Arrays) -> Arrays:
    """As the rewritten graph takes it, but with bags not yet pooled."""
    made = {piece.name: request[piece.source][:, piece.start : piece.stop] for piece in model.form.columns}
    arrays = {name: array for name, array in (request | made).items() if name in model.form.graph.inputs}
    for bag in model.form.bags:
        ids = request[bag.ids]
        bounds = np.append(request[bag.offsets], [len(ids)] * (not bag.last_offset)).astype(np.int64)
        lengths = np.diff(bounds)
        # A power of two, so that most requests have the same shape and can be joined.
        present = np.arange(1 << int(lengths.max(initial=1)).bit_length()) < lengths[:, None]
        scales = request[bag.scales] if bag.scales else np.ones(len(ids))
        for ending, values in ((BAG_IDS, ids.astype(np.int64)), (BAG_SCALES, scales.astype(np.float32))):
            arrays[bag.name + ending] = np.zeros(present.shape, values.dtype)
            arrays[bag.name + ending][present] = values[bounds[0] : bounds[-1]]
        arrays[bag.name + BAG_PRESENT] = present
    return arrays


def _joined(given: Sequence[tuple[Batch, Array | None]]) -> Iterator[tuple[Batch, Array | None]]:
    """Requests of equal shapes as one case, since each case has a fixed cost at every update."""
    alike: dict[object, list[list[tuple[Batch, Array | None]]]] = {}
    room: dict[object, int] = {}
    for batch, labels in given:
        shapes = tuple(array.shape[1:] for array in batch.arrays.values())
        size = sum(array.nbytes for array in batch.arrays.values())
        if size > room.get(shapes, -1):
            alike.setdefault(shapes, []).append([])
            room[shapes] = _CASE_BYTES
        alike[shapes][-1].append((batch, labels))
        room[shapes] -= size
    for group in (group for groups in alike.values() for group in groups):
        arrays = {name: np.concatenate([batch.arrays[name] for batch, _ in group]) for name in group[0][0].arrays}
        marks = [labels for _, labels in group if labels is not None]
        counts = tuple(count for batch, _ in group for count in batch.counts)
        yield Batch(arrays, counts), np.concatenate(marks) if marks else None


def _generated(model: OriginalModel) -> tuple[list[Batch], dict[str, int]]:
    """With the size at which each table would get others. Ids stay below a power of two, so that is seldom."""
    graph, bags = model.form.graph, model.form.bags
    generator, original = Generator(graph, model.ports), Evaluator(graph, model.weights)
    generator.id_counts = {name: _id_bound(count) for name, count in generator.id_counts.items()}
    sizes = {name: model.original.weights[name].shape[0] for name in (*model.lookups.tables, *(b.table for b in bags))}
    resampled_at = {name: 2 * _id_bound(size) for name, size in sizes.items() if size < _GENERATED_IDS}
    batches, whole = list(model.probed.checks), model.probed.unbatched
    for source in (source for choices in generator.sources() for source in choices):
        with suppress(InvalidRequestError):
            drawn = [
                Batch.draw(source, counts, model.shared)
                for counts in (_UNBATCHED_COUNTS if whole else [_GENERATED_COUNTS])
            ]
            outputs = [output for batch in drawn for output in original.run(batch.arrays).values()]
            if any(output.dtype.kind != "f" or np.isfinite(output).any() for output in outputs):
                batches = drawn
                break
    random = np.random.default_rng(0)
    for number, batch in enumerate(batches):
        arrays = {name: array for name, array in batch.arrays.items() if all(name != bag.name for bag in bags)}
        for bag in bags:
            ids = random.integers(_id_bound(sizes[bag.table]), size=(sum(batch.counts), 3))
            made: Arrays = {BAG_IDS: ids, BAG_SCALES: np.ones(ids.shape, np.float32), BAG_PRESENT: ids >= 0}
            arrays |= {bag.name + ending: array for ending, array in made.items()}
        batches[number] = Batch(arrays, batch.counts)
    return batches, resampled_at


def _id_bound(rows: int) -> int:
    return min(_GENERATED_IDS, 1 << max(rows, 1).bit_length() - 1)
