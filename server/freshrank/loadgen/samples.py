"""The set of requests that a benchmark draws from: given, read from a file, or generated."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash

from freshrank.files.requests import Arrays
from freshrank.loadgen.report.result import SampleFacts
from freshrank.loadgen.requests.generate import MAX_SAMPLE_BYTES, Recipe, generate
from freshrank.loadgen.requests.rows import Grouping, load_requests
from freshrank.loadgen.spec import Counts, Spec
from freshrank.loadgen.target import Target
from session_group.delta import nearest
from session_group.errors import FreshrankError, SettingsError
from session_group.execution.binding import Signature
from session_group.options import matches
from session_group.plan import Port
from session_group.tensors import DTYPES, Array, encode, pack, quote

DEFAULT_CANDIDATES = 64
DEFAULT_LENGTH = 16
_CHECKED_SAMPLES = 8


@dataclass(frozen=True)
class Samples:
    source: str
    requests: Sequence[Arrays]
    labels: Sequence[Array] | None = None  # for each request, one for each candidate
    notes: tuple[str, ...] = ()

    def candidates(self) -> list[int]:
        return [_rows(request) for request in self.requests]

    def distinct(self) -> list[int]:
        """The first of each kind."""
        firsts: dict[int, int] = {}
        for index, request in enumerate(self.requests):
            firsts.setdefault(xxhash.xxh3_64_intdigest(b"".join(map(encode, request.values()))), index)
        return list(firsts.values())


def gather(
    spec: Spec, target: Target, given: Sequence[Mapping[str, Array]] | None, labels: Sequence[Array] | None
) -> Samples:
    original = target.original
    shared = _matching("--shared-inputs", spec.shared_inputs, target.inputs) if target.inputs else set()
    if original:  # some columns of a packed input cannot be sent as one row
        shared |= set(original.plan.shared) - {piece.name for piece in original.plan.columns}
    if given is not None:
        samples = Samples(
            "given", [dict(request) for request in given[: spec.samples]], labels and labels[: spec.samples]
        )
    elif spec.requests:
        grouping = Grouping(spec.group_by, frozenset(shared), spec.counts(), DEFAULT_CANDIDATES, spec.seed)
        read = load_requests(Path(spec.requests).expanduser(), target.inputs, spec.label, grouping, spec.samples)
        samples = Samples(spec.requests, *read)
    else:
        samples = _generated(spec, target, shared)
    if not samples.requests:
        raise SettingsError("there is no request to send")
    if samples.source != "generated" and target.inputs:
        samples = replace(samples, requests=_typed(samples, target.inputs))
    if spec.tile:
        fixed = {port.name for port in target.inputs if port.shape and port.shape[0] >= 0}
        samples = replace(samples, requests=[_tiled(request, fixed) for request in samples.requests])
        if sum(array.nbytes for request in samples.requests for array in request.values()) > 2 * MAX_SAMPLE_BYTES:
            raise SettingsError(f"once tiled, the requests are over {2 * MAX_SAMPLE_BYTES} bytes; lower --samples")
    return samples


def describe(samples: Samples, target: Target, cache_bytes: int | None) -> tuple[SampleFacts, list[str]]:
    """A set defeats the processor's caches if it reads more table rows than they hold, or most of the rows."""
    touched, defeats, distinct, notes = None, None, len(samples.distinct()), list(samples.notes)
    if target.original:
        touched, whole = target.original.table_use(samples.requests)
        if cache_bytes or touched >= whole / 2:
            defeats = touched >= min(whole / 2, 2 * (cache_bytes or whole))
    if defeats is None:
        notes.append("it is not known whether the requests read enough table rows to defeat the server's caches")
    elif not defeats:
        notes.append(
            f"the requests read only {(touched or 0) / 2**20:.1f} MiB of the tables, too little to defeat the "
            "processor's caches, so real traffic may be slower; use more requests"
        )
    mean = round(statistics.fmean(samples.candidates()), 2)
    return SampleFacts(samples.source, len(samples.requests), distinct, mean, touched, defeats), notes


def _generated(spec: Spec, target: Target, shared: set[str]) -> Samples:
    original, zipf = target.original, spec.zipf_exponent if spec.ids == "zipf" else None
    examples = original.setup.warmup if original else ()
    usual = max(1, round(statistics.median(map(_rows, examples)))) if examples else DEFAULT_CANDIDATES
    counts = spec.counts() or (target.workload.candidates if target.workload else Counts(usual, usual))
    ranges = {
        name: np.array(count)
        for pattern, count in spec.id_ranges.items()
        for name in _matching("--id-range", [pattern], target.inputs)
    }

    def draw(recipes: Sequence[Recipe], count: int | None) -> list[Arrays]:
        ranged = [
            Recipe(one.name, one.datatype, one.shape, ranges[one.name]) if one.name in ranges else one
            for one in recipes
        ]
        return generate(ranged, shared, counts, count, np.random.default_rng(spec.seed), zipf)

    if original is None:
        if not target.inputs:
            raise SettingsError("the server's metadata lists no inputs; give requests with --requests")
        recipes = [_blind(port, DEFAULT_LENGTH if spec.length is None else spec.length) for port in target.inputs]
        narrow = [one.name for one in recipes if DTYPES[one.datatype].kind in "iuO" and one.name not in ranges]
        note = (
            f"ids are only 0 and 1 in {', '.join(map(quote, narrow[:3]))}{', ...' * (len(narrow) > 3)}; set --id-range"
        )
        return Samples("generated", draw(recipes, spec.samples), notes=(note,) if narrow else ())
    lengths = (DEFAULT_LENGTH, None) if spec.length is None else (spec.length,)  # a free length may be baked in
    for recipes in chain.from_iterable(map(original.recipes, lengths)):
        # Ids that the user chose may lie outside the tables on purpose, so only our own are checked.
        trial = generate(recipes, shared, counts, _CHECKED_SAMPLES, np.random.default_rng(spec.seed))
        if all(map(original.answer, trial)):
            few = all(one.limits is None for one in recipes) and bool(original.tables)
            notes = ("the model refuses freely drawn ids, so requests reuse a few rows that it accepts",) * few
            return Samples("generated", draw(recipes, spec.samples), notes=notes)
    raise SettingsError("the model refuses generated requests; change --candidates or --length, or give --requests")


def _blind(port: Port, length: int) -> Recipe:
    shape = (-1,) if port.shape is None else port.shape
    return Recipe(port.name, port.datatype, (*shape[:1], *(length if size < 0 else size for size in shape[1:])))


def _matching(flag: str, patterns: Sequence[str], ports: Sequence[Port]) -> set[str]:
    names = [port.name for port in ports]
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise SettingsError(f"{flag}: no input matches {quote(pattern)}; {nearest(pattern, names)}")
    return {name for name in names if any(matches(name, pattern) for pattern in patterns)}


def _typed(samples: Samples, ports: Sequence[Port]) -> list[Arrays]:
    """In the model's own types and shapes, which other servers insist on and ours is fastest with."""
    signature, typed = Signature(ports, {}, batchable=False), []
    for number, request in enumerate(samples.requests, 1):
        try:
            typed.append(signature.arrays(*pack({name: np.asarray(value) for name, value in request.items()})))
        except FreshrankError as error:
            raise SettingsError(f"request {number} ({samples.source}): {error}") from None
    return typed


def _rows(request: Mapping[str, Array]) -> int:
    """The commonest length but 1, since the flat ids of bags are longer than the batch."""
    lengths = [len(array) for array in request.values() if array.ndim and len(array) != 1]
    return statistics.mode(lengths) if lengths else 1


def _tiled(request: Arrays, fixed: set[str]) -> Arrays:
    rows = _rows(request)
    return {
        name: np.broadcast_to(array, (rows, *array.shape[1:]))
        if array.shape[:1] == (1,) and name not in fixed
        else array
        for name, array in request.items()
    }
