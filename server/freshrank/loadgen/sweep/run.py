"""A sweep from start to end: measure what is not yet on disk, choose and confirm the best, and write the reports."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import xxhash
from msgspec.structs import replace

import freshrank
from freshrank.config.model import parse_config, parse_overrides
from freshrank.loadgen.isolated import Job, OutOfTimeError, run_isolated
from freshrank.loadgen.report.result import Progress, Result
from freshrank.loadgen.spec import Spec
from freshrank.loadgen.sweep import grid
from freshrank.loadgen.sweep.config_text import with_values
from freshrank.loadgen.sweep.folder import REPORTS, SweepFolder, claim_folder
from freshrank.loadgen.sweep.grid import Axes, Point
from freshrank.loadgen.sweep.records import Best, Record, Standing, Sweep, standings_of
from freshrank.loadgen.sweep.report import report_html
from freshrank.loadgen.sweep.subject import Subject, find_subject
from freshrank.loadgen.sweep.table import csv_bytes
from session_group.errors import FreshrankError, SettingsError
from session_group.machine import usable_cores

DEFAULT_BUDGET_S, DEFAULT_STUDIES, MAX_STUDIES = 1800, 3, 25
_POINT_LIMIT_S = 3600  # beyond what its own duration needs

Measure: TypeAlias = Callable[[Spec, float, Callable[[Progress], None]], Result]
Tell: TypeAlias = Callable[[str, Progress | Record], None]


@dataclass(frozen=True)
class Plan:
    base: Spec
    axes: Axes
    folder: Path
    best: bool = False
    studies: int | None = None
    budget_s: float | None = None
    retry_failed: bool = False


def _in_fresh_process(spec: Spec, limit_s: float, progress: Callable[[Progress], None]) -> Result:
    return run_isolated(Job(spec), limit_s, progress)


def run_sweep(plan: Plan, tell: Tell, measure: Measure = _in_fresh_process) -> Sweep:
    """If it is interrupted, the reports are written for the points so far."""
    axes, subject = _checked_axes(plan), find_subject(plan.base)
    with claim_folder(plan.folder.expanduser().absolute(), subject.folder) as folder:
        if plan.best:
            folder.check_config()
        sweeper = _Sweeper(plan, axes, subject, folder, tell, measure)
        try:
            sweeper.measure_grid()
            if plan.best and sweeper.records and (leader := standings_of(sweeper.records)[0]).median:
                sweeper.confirm(leader)
        except (KeyboardInterrupt, SystemExit):
            sweeper.notes.append("the sweep was interrupted; run the same command again to resume it")
            raise
        finally:
            sweep = sweeper.outcome()
            contents = msgspec.json.format(msgspec.json.encode(sweep)), csv_bytes(sweep), report_html(sweep)
            for name, data in zip(REPORTS, contents, strict=True):
                folder.write(name, data)
    return sweep


def _checked_axes(plan: Plan) -> Axes:
    axes = dict(plan.axes)
    if plan.studies is not None and not 1 <= plan.studies <= MAX_STUDIES:
        raise SettingsError(f"--studies is {plan.studies}; it must be from 1 to {MAX_STUDIES}")
    if plan.budget_s is not None and not plan.budget_s > 0:
        raise SettingsError(f"--budget is {plan.budget_s:g}; it must be a number of seconds above 0")
    if both := axes.keys() & parse_overrides(plan.base.overrides).keys():
        raise SettingsError(f"{min(both)} is an axis and is also fixed by --set; leave one out")
    for rate in axes.get("qps", ()):
        values: dict[str, Any] = {**msgspec.structs.asdict(plan.base), "qps": rate}
        Spec(**values)  # which checks itself
    if plan.best:
        if "qps" in axes:
            raise SettingsError("--best searches for each point's highest rate, so leave qps out")
        if len(axes.get("candidates", ())) > 1:
            raise SettingsError("--best compares settings under one load, so give one value of candidates")
        if axes.keys() <= set(grid.LOAD_AXES):
            cores, fixed = usable_cores(), parse_overrides(plan.base.overrides)
            usual = {"sessions": sorted({1, max(1, cores // 2), cores}), "max_batch_rows": [256, 1024, 4096]}
            axes |= {name: values for name, values in usual.items() if name not in fixed}
    if not axes:
        raise SettingsError("there is nothing to vary; give an axis such as --sessions 1,2,4, a --file, or --best")
    grid.points_of(axes)
    return axes


class _Sweeper:
    def __init__(
        self, plan: Plan, axes: Axes, subject: Subject, folder: SweepFolder, tell: Tell, measure: Measure
    ) -> None:
        self.records: list[Record] = []
        self.notes: list[str] = []
        self._plan, self._axes, self._subject, self._folder = plan, axes, subject, folder
        self._tell, self._measure = tell, measure
        self._studies = plan.studies or (DEFAULT_STUDIES if plan.best else 1)
        self._resumed = 0
        self._best: Best | None = None

    def measure_grid(self) -> None:
        """Every point has one study before any has a second, and later studies start with the leaders."""
        budget_s = self._plan.budget_s or (DEFAULT_BUDGET_S if self._plan.best else math.inf)
        deadline, points = time.monotonic() + budget_s, grid.points_of(self._axes)
        total, number = len(points) * self._studies, 0
        for study in range(1, self._studies + 1):
            leaders = [standing.point for standing in standings_of(self.records)]
            for point in leaders + [point for point in points if point not in leaders]:
                number += 1
                title = f"{number}/{total} {grid.label_of(point)}" + f" (study {study})" * (self._studies > 1)
                self._visit(title, point, study, deadline)
        if left := total - len(self.records):
            self.notes.append(
                f"the budget of {budget_s:g} s ran out with {left} of {total} runs left; "
                "run the same command again to go on"
            )

    def confirm(self, leader: Standing) -> None:
        """Both runs are new, with a seed that no study used: the winner of many noisy runs is partly lucky."""
        base, study = self._plan.base, self._studies + 1
        values = parse_overrides(base.overrides) | grid.model_settings_of(leader.point)
        path = self._folder.write_config(with_values(self._subject.config, values))
        load = {name: value for name, value in leader.point.items() if name in grid.LOAD_AXES}
        written = parse_config(path.read_bytes(), str(path))
        as_written = grid.with_settings(replace(base, overrides=(), **load), written)
        chosen = self._run("confirming the best", "confirm-best", leader.point, study, lambda: as_written)
        defaults = self._run("the defaults", "confirm-defaults", load, study, lambda: replace(base, **load))
        self._best = Best(
            point=leader.point,
            median_qps=leader.median,
            config=str(path),
            confirmed=chosen.rate > 0 and chosen.rate >= defaults.rate,
            speedup=round(chosen.rate / defaults.rate, 3) if defaults.rate else None,
            chosen=chosen,
            defaults=defaults,
        )

    def outcome(self) -> Sweep:
        notes, results = list(self.notes), [record.result for record in self.records if record.result]
        if limited := sum(result.generator.limited for result in results):
            notes.append(f"in {limited} of {len(results)} runs the load generator was the limit, not the server")
        if any(result.samples.defeats_caches is False for result in results):
            notes.append("the requests read too few table rows to defeat the processor's caches; raise --samples")
        return Sweep(
            target=self._plan.base.target,
            folder=str(self._folder.path),
            axes=self._axes,
            records=tuple(self.records),
            resumed=self._resumed,
            standings=tuple(standings_of(self.records)),
            best=self._best,
            notes=tuple(notes),
        )

    def _visit(self, title: str, point: Point, study: int, deadline: float) -> None:
        base = self._plan.base
        identity = freshrank.__version__, self._subject.stamp, base, point
        key = f"{xxhash.xxh3_64_hexdigest(msgspec.json.encode(identity, order='sorted'))}-{study}"
        earlier = self._folder.load(key)
        if earlier and not (earlier.state == "failed" and self._plan.retry_failed):
            self.records.append(replace(earlier, point=point))
            self._resumed += 1
        elif (left_s := deadline - time.monotonic()) > 0:
            try:
                self.records.append(self._run(title, key, point, study, partial(grid.spec_of, base, point), left_s))
            except OutOfTimeError:
                return  # the budget's doing, which says nothing about the point

    def _run(
        self, title: str, key: str, point: Point, study: int, spec: Callable[[], Spec], left_s: float = math.inf
    ) -> Record:
        base = self._plan.base
        limit_s, logs = _POINT_LIMIT_S + 8 * base.duration_s, str(self._folder.path / "logs" / key)
        try:
            seeded = replace(spec(), seed=(base.seed + study - 1) % 2**32, logs=logs)
            result = self._measure(seeded, min(limit_s, left_s), partial(self._tell, title))
            record = Record(point=point, study=study, state="valid" if result.valid else "invalid", result=result)
        except FreshrankError as error:
            if isinstance(error, OutOfTimeError) and left_s < limit_s:
                raise
            record = Record(point=point, study=study, state="failed", error=str(error))
        self._folder.save(key, record)
        self._tell(title, record)
        return record
