"""One benchmark from start to end: find the target, make the requests, run, and judge."""

import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

import freshrank
from freshrank.checkpoints.storage.scratch import scratch_folder, sweep_scratch
from freshrank.files.requests import Arrays
from freshrank.loadgen.driver.control import DriverHandle, Observer
from freshrank.loadgen.report import result as facts
from freshrank.loadgen.report.hardware import describe_hardware
from freshrank.loadgen.report.result import BenchmarkError, Progress, Reading, Result
from freshrank.loadgen.report.stages import stage_means
from freshrank.loadgen.requests.payloads import Route, write_payloads
from freshrank.loadgen.samples import Samples, describe, gather
from freshrank.loadgen.scenarios.accuracy import assess, outputs_of
from freshrank.loadgen.scenarios.audits import Auditor
from freshrank.loadgen.scenarios.run import Measurement, Runner, seeds
from freshrank.loadgen.security import Security
from freshrank.loadgen.spec import Scenario, Spec
from freshrank.loadgen.target import Target, open_target
from freshrank.runtime.launch import launch
from session_group.errors import SettingsError
from session_group.machine import usable_cores
from session_group.tensors import Array

if TYPE_CHECKING:
    from freshrank.loadgen.updates import Updater

KEPT_LOG_FOLDERS = 100
_TRIED_FIRST = 3
_NOTED_SHARE_OF_CORES = 0.25


@dataclass
class _Findings:
    measurement: Measurement
    reasons: list[str]
    notes: list[str] = field(default_factory=list)
    accuracy: facts.Accuracy | None = None
    audits: tuple[facts.Audit, ...] = ()
    freshness: facts.Freshness | None = None


def run_benchmark(
    spec: Spec,
    *,
    requests: Sequence[Mapping[str, Array]] | None = None,
    labels: Sequence[Array] | None = None,
    progress: Callable[[Progress], None] | None = None,
    cancel: threading.Event | None = None,
    counters: Callable[[], Reading | None] | None = None,
    security: Security | None = None,
) -> Result:
    """Blocks until the benchmark ends. An invalid run is a result; what prevents a run raises a FreshrankError.

    Args:
        requests: To send, in place of a file or generated ones.
        labels: For accuracy mode: for each of `requests`, 0 or 1 for each candidate.
        progress: Called on this thread, about twice a second during a run.
        cancel: Setting it, from any thread, stops the load and raises CancelledError.
        counters: Reads a running server's time per stage, in place of its admin port.
        security: For a running server. Without it, no token is taken from the environment.
    """
    if sys.platform != "linux":
        raise BenchmarkError("benchmarks run on Linux only")
    if find_spec("mlperf_loadgen") is None:
        raise BenchmarkError("benchmarks need MLCommons' LoadGen; run pip install mlcommons-loadgen")
    if labels is not None and len(labels) != len(requests or ()):
        raise SettingsError(f"there are labels for {len(labels)} requests, not for {len(requests or ())}")
    observer = Observer(progress, cancel)
    observer.tell(Progress("preparing"))
    with ExitStack() as stack:
        sweep_scratch()
        scratch = stack.enter_context(scratch_folder())
        target = stack.enter_context(open_target(spec, scratch, security))
        observer.check()
        samples = gather(spec, target, requests, labels)
        if spec.accuracy and samples.labels is None and target.original is None:
            raise SettingsError("accuracy mode needs labels (--requests with --label) or the export (--reference)")
        logs, hardware = _log_folder(spec.logs), describe_hardware()
        sample_facts, notes = describe(samples, target, hardware.cache_bytes)
        if spec.accuracy:  # the other notes are about speed
            notes = list(samples.notes)
        observer.check()

        updater, route, admin = None, target.route, spec.admin and spec.admin.rpartition("://")[2].rstrip("/")
        if spec.updates_per_second and target.original:
            from freshrank.loadgen.updates import Updater

            updater = stack.enter_context(closing(Updater(spec, target.original, scratch / "models" / route.model)))
            route = replace(route, address=str(updater.folder))
        if not target.running and route.protocol != "in-process":
            route, admin = _start_server(stack, spec, route)
        write_payloads(scratch / "payloads", route, samples.requests)
        driver = stack.enter_context(closing(DriverHandle(route, scratch / "payloads", admin, observer, counters)))
        runner = Runner(spec, driver, len(samples.requests), target.bound_ms, logs)
        first = range(min(_TRIED_FIRST, len(samples.requests)))
        runner.try_first(first, _advice(spec, target, samples))
        if spec.accuracy:
            found = _accuracy(spec, target, samples, runner, observer)
        else:
            auditor = Auditor(runner, samples, route.protocol, first) if spec.audit else None
            found = _performance(spec, runner, auditor, updater)
            found.notes[:0] = _generator_notes(spec, found.measurement, target.on_this_machine)
    found.notes += notes + ["requests went over TLS"] * bool(route.tls)
    result = _result(spec, target, samples, found, driver.processes, sample_facts, hardware, logs)
    (logs / "result.json").write_bytes(msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    return result


def _start_server(stack: ExitStack, spec: Spec, route: Route) -> tuple[Route, str]:
    given = {"gateways": spec.gateways, "device": spec.device, "drain-delay-s": 0}
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    server = stack.enter_context(launch(route.address, *flags, overrides=route.overrides))
    return replace(route, address=server.grpc if route.protocol == "grpc" else server.http), server.admin


def _scenario(spec: Spec) -> Scenario:
    """Accuracy mode has no peak to search for, so with no rate it sends as fast as it can."""
    return "offline" if spec.accuracy and spec.scenario == "server" and spec.qps is None else spec.scenario


def _advice(spec: Spec, target: Target, samples: Samples) -> str:
    hints = ["check the requests against the model"]
    if samples.source == "generated":
        hints = ["it was generated, so set --id-range, --length or --candidates, or give --requests"]
    if target.running and not spec.tile and len({array.shape[:1] for array in samples.requests[0].values()}) > 1:
        hints.append("a server that does not broadcast one-row inputs needs --tile")
    if target.running and target.route.protocol == "http":
        hints.append("one without binary tensors needs --protocol http-json")
    return "; ".join(hints)


def _performance(spec: Spec, runner: Runner, auditor: Auditor | None, updater: "Updater | None") -> _Findings:
    if updater:
        runner.during = updater.running
    measurement = runner.measure()
    outcome = measurement.outcome
    found = _Findings(measurement, list(outcome.reasons))
    if measurement.search and outcome.reasons:
        found.reasons.insert(0, "no valid rate was found; the figures are those of the last trial")
    if spec.scenario != "offline" and not outcome.reasons and outcome.tally.elapsed_s > 1.2 * spec.duration_s + 0.5:
        found.notes.append("the run went on past --duration, until LoadGen had enough queries for its percentile")
    if auditor:
        found.audits = auditor.answers(outcome.tally, spec.tolerance), auditor.caching()
        found.reasons += [f"the {one.name} audit failed: {one.detail}" for one in found.audits if not one.passed]
    if updater:
        found.freshness, reasons = updater.freshness(outcome.tally.versions, outcome.tally.elapsed_s)
        found.reasons += reasons
        if (reached := found.freshness.updates_per_second) < 0.8 * spec.updates_per_second:
            found.notes.append(f"only {reached:g} updates a second were published")
    return found


def _generator_notes(spec: Spec, measurement: Measurement, same_machine: bool) -> list[str]:
    outcome = measurement.outcome
    if outcome.limited:
        return ["the load generator, not the server, was the limit; give it more --processes or cores of its own"]
    at_full_load = spec.scenario == "offline" or measurement.search or outcome.reasons
    share = outcome.tally.cores / usable_cores()
    if same_machine and at_full_load and share >= _NOTED_SHARE_OF_CORES and not outcome.server_is_slow:
        return [f"the load generator took {share:.0%} of this machine's cores; the server may do better without it"]
    return []


def _accuracy(spec: Spec, target: Target, samples: Samples, runner: Runner, observer: Observer) -> _Findings:
    indices, notes = range(len(samples.requests)), ["this is accuracy mode: only the answers are judged, not the speed"]
    measurement = runner.each_once(_scenario(spec), indices, Progress("measuring", spec.qps), spec.concurrency)
    first = measurement.outcome.tally
    if first.errors == first.overloaded and (missed := [index for index in indices if index not in first.answers]):
        notes.append(f"the server was too busy for {len(missed)} requests, so they were sent again one at a time")
        again = runner.each_once("offline", missed, Progress("measuring"), window=1)
        outcome = replace(
            measurement.outcome, tally=first.with_retry(again.outcome.tally), reasons=again.outcome.reasons
        )
        measurement = replace(measurement, outcome=outcome, after=again.after)
    found, tally = _Findings(measurement, list(measurement.outcome.reasons), notes), measurement.outcome.tally
    if len(tally.kept) < tally.answered:
        raise BenchmarkError("the answers are too large to keep; lower --samples")

    def reference(index: int) -> Arrays | None:
        observer.check()
        return target.original.answer(samples.requests[index]) if target.original else None

    if answers := {index: outputs_of(target.route.protocol, reply) for index, _, reply in tally.kept}:
        found.accuracy, reasons, notes = assess(spec, answers, samples.labels, reference if target.original else None)
        found.reasons += reasons
        found.notes += notes
    return found


def _result(
    spec: Spec,
    target: Target,
    samples: Samples,
    found: _Findings,
    processes: int,
    sample_facts: facts.SampleFacts,
    hardware: facts.Hardware,
    logs: Path,
) -> Result:
    measurement = found.measurement
    outcome, tally, sizes = measurement.outcome, measurement.outcome.tally, samples.candidates()
    answered = max(1, tally.answered)
    candidates_per_s = outcome.qps * sum(sizes[index] * count for index, count in tally.answers.items()) / answered
    round_trip_ms = 1000 * tally.round_trip_s / answered
    stages = stage_means(measurement.before, measurement.after, round_trip_ms)
    if tally.answered == tally.issued and (spec.accuracy or spec.scenario != "multi-stream"):
        stages["generator"] = max(0.0, outcome.latency_ms.mean - round_trip_ms)
    per_unit = None
    if sessions := measurement.before.sessions if measurement.before else ():
        gpus = len({session.device for session in sessions if not session.device.startswith("cpu")})
        threads = sum(session.threads for session in sessions if session.device == "cpu")  # the event loop is no core
        count = gpus or (max(1, threads) if target.running else hardware.cores)
        rates = round(outcome.qps / count, 2), round(candidates_per_s / count, 1)
        per_unit = facts.PerUnit("gpu" if gpus else "core", count, *rates)
    return Result(
        valid=not found.reasons,
        reasons=tuple(found.reasons),
        notes=tuple(found.notes),
        scenario=_scenario(spec),
        qps=round(outcome.qps, 2),
        target_qps=measurement.target_qps,
        candidates_per_s=round(candidates_per_s, 1),
        per_unit=per_unit,
        latency_ms=outcome.latency_ms,
        latency_bound_ms=target.bound_ms,
        stages_ms={stage: round(value, 4) for stage, value in stages.items()},
        duration_s=round(tally.elapsed_s, 3),
        requests=facts.Requests(tally.issued, tally.answered, tally.errors, tally.lost),
        search=measurement.search,
        accuracy=found.accuracy,
        audits=found.audits,
        freshness=found.freshness,
        generator=facts.GeneratorLoad(processes, tally.busy and round(tally.busy, 3), outcome.limited),
        samples=sample_facts,
        model=facts.ModelFacts(target.route.model, target.original.base.content_id if target.original else None),
        loadgen=facts.LoadGenFacts(outcome.version, seeds(spec.seed), str(logs)),
        hardware=hardware,
        # Headers often carry credentials, and so may the address of a remote store.
        settings=msgspec.structs.replace(
            spec,
            protocol=target.route.protocol,
            headers=dict.fromkeys(spec.headers, ""),
            overrides=tuple(re.sub(r"(?is)(rediss?://).*@", r"\1", text) for text in spec.overrides),
        ),
        freshrank_version=freshrank.__version__,
    )


def _log_folder(chosen: str | None) -> Path:
    """By default a new one in the user's cache, where only the latest few are kept."""
    try:
        if chosen:
            folder = Path(chosen).expanduser().absolute()
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "freshrank" / "bench"
        root.mkdir(parents=True, exist_ok=True)
        for old in sorted(root.glob("????????-??????-*"))[: 1 - KEPT_LOG_FOLDERS]:
            shutil.rmtree(old, ignore_errors=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-", time.gmtime()), dir=root))
    except (OSError, RuntimeError) as error:
        if chosen:
            raise SettingsError(f"--logs: cannot write to {chosen}: {error}") from None
        return Path(tempfile.mkdtemp(prefix="freshrank-logs-"))  # a container may have no home to write to
