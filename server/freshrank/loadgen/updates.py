"""Publishes deltas to a scratch copy of the model during a run, and times how soon answers come from them."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from freshrank.checkpoints.publishing.publisher import Publisher
from freshrank.config.model import CONFIG_NAMES
from freshrank.files.requests import MAX_FILE_BYTES
from freshrank.loadgen.driver.live import Histogram
from freshrank.loadgen.original import Original
from freshrank.loadgen.report.result import BenchmarkError, Freshness
from freshrank.loadgen.spec import Spec
from session_group.errors import FreshrankError, SettingsError
from session_group.tensors import Array

_NOISE = 1e-3
_WARMUP_NAMES = ("warmup.npz", "warmup.json", "warmup.jsonl")
_LEAST_GRACE_S = 1


class Updater:
    def __init__(self, spec: Spec, original: Original, folder: Path) -> None:
        self.folder = folder
        self._spec, self._original, self._rng = spec, original, np.random.default_rng(spec.seed)
        types, plan = original.export.types(), original.plan
        self._keyed = {table: original.keyed[name] for name, tables in plan.keyed_tables.items() for table in tables}
        changeable = [name for name in plan.tables or sorted(plan.dense_sources()) if name not in plan.baked]
        self._names = [
            name
            for name in changeable
            if name in types
            and types[name].dtype.kind == "f"
            and (name not in self._keyed or len(self._keyed[name].keys))
        ]
        if not self._names:
            raise SettingsError("--updates-per-second: the model has no table or weight that a delta can change")
        self._publisher = Publisher(folder)
        keys = {name: (vocabulary.keys, vocabulary.rows) for name, vocabulary in original.keyed.items()}
        self._publisher.publish(original.base.path, keys=keys or None)
        if store := original.store:
            wanted = [*CONFIG_NAMES, *_WARMUP_NAMES, original.setup.settings.warmup_file or ""]
            view = store.view()
            for named in (name for name in wanted if name and ".." not in name and name[0] != "/"):
                for name in [named] if view.stat(named) else [f"{named}/{inner}" for inner in view.files(named)]:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(store.read(name, MAX_FILE_BYTES))
        self._runs: list[tuple[float, float, dict[int, float]]] = []  # start, end, and when each version was begun

    def close(self) -> None:
        self._publisher.close()

    @contextmanager
    def running(self) -> Iterator[None]:
        stop, started, begun, errors = threading.Event(), time.monotonic(), dict[int, float](), list[Exception]()

        def publish() -> None:
            for turn in count():
                if stop.wait(max(0, started + (turn + 0.5) / self._spec.updates_per_second - time.monotonic())):
                    return
                try:
                    delta, now = self._delta(self._names[turn % len(self._names)]), time.monotonic()
                    begun[self._publisher.update(**delta)] = now
                except (FreshrankError, OSError) as error:
                    errors.append(error)
                    return

        thread = threading.Thread(target=publish, name="updates", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        if errors:
            raise BenchmarkError(f"a delta could not be published: {errors[0]}")
        self._runs.append((started, time.monotonic(), begun))

    def freshness(self, answered: Mapping[str, float], answered_for_s: float) -> tuple[Freshness, list[str]]:
        """For the run in which each version first `answered`, with the reasons that make that run invalid."""
        seen = {int(version): when for version, when in answered.items()}
        first = min(seen.values(), default=time.monotonic())
        started, ended, begun = next(run for run in reversed(self._runs) if run[0] <= first)
        lags, arrival = [], np.inf
        for version in sorted({*begun, *seen}, reverse=True):  # a server may step over versions
            arrival = min(arrival, seen.get(version, np.inf))
            if version in begun and arrival < np.inf:
                lags.append(arrival - begun[version])
        # The last deltas race the end of the run.
        cutoff = min(ended, first + answered_for_s) - max(_LEAST_GRACE_S, 2 * max(lags, default=0))
        missed = sum(when < cutoff and version > max(seen, default=0) for version, when in begun.items())
        lag = Histogram().add(np.array(lags)).milliseconds() if lags else None
        freshness = Freshness(len(begun), len(lags), round(len(begun) / (ended - started), 2), lag)
        return freshness, [f"{missed} of {len(begun)} updates were never served"] * bool(missed)

    def _delta(self, name: str) -> dict[str, Any]:
        """Values near the export's own, so that the model stays sound however long the run is."""
        values = self._original.export.array(name)
        if name not in self._original.plan.tables:
            return {"weights": {name: self._nudged(values)}}
        vocabulary = self._keyed.get(name)
        size = len(vocabulary.keys if vocabulary else values)
        chosen = np.sort(self._rng.choice(size, min(size, self._spec.update_rows), replace=False))
        ids, rows = (vocabulary.keys[chosen], vocabulary.rows[chosen]) if vocabulary else (chosen, chosen)
        return {"rows": {name: (ids, self._nudged(values[rows]))}}

    def _nudged(self, values: Array) -> Array:
        return np.asarray(values * (1 + _NOISE * self._rng.standard_normal(values.shape)), values.dtype)
