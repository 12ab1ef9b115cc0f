"""Checks and times the GPU backends in one call: python benchmarks/gpu.py --out gpu.json [--exports FOLDER]

Each part runs in a process of its own, so a crash or a spoilt CUDA context costs only that part. It exits non-zero if
a check failed or did not finish. With `--backend cpu` it tries itself out where there is no GPU.
"""

# ruff: noqa: E402
import argparse
import json
import os
import queue
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

SOURCES = [str(Path(__file__).resolve().parents[1] / folder) for folder in ("", "server", "clients/python")]
sys.path[:0] = SOURCES

import numpy as np
import onnx

from benchmarks.gpu_wire import Wire
from freshrank.loadgen import workloads
from session_group.backends import runtime
from session_group.backends.device import CUDA
from session_group.backends.select import why_cpu_only, why_no_gpu, why_no_tensorrt
from session_group.delta import Delta, Rows
from session_group.graph.export import read_export
from session_group.group import SessionGroup, Source
from session_group.machine import usable_cores
from session_group.options import GroupOptions
from session_group.plan import Brief, Packed
from session_group.planning.cases import CALIBRATION_REQUESTS
from session_group.planning.planner import make_plan
from session_group.request import Request
from session_group.tables.version import Version
from session_group.tensors import Array, pack

Arrays = Mapping[str, Array]
Result = dict[str, Any]
Checks = Iterator[tuple[str, Callable[[], Result]]]
TARGET_RATIO = 0.25  # of InferenceSession.run with the CUDA provider, for `rank` with 128 candidates
MAX_BATCH_ROWS = 2048
GPU_TESTS = "tests/session_group/backends/test_cuda.py", "tests/session_group/accuracy/test_precision.py"
# In the order of their worth, with the most of the whole time that each may take.
PARTS = {
    "speed": 0.2,
    "tests": 0.2,
    "wire": 0.4,
    "deltas": 0.15,
    "tiers": 0.15,
    "precisions": 0.2,
    "exports": 0.4,
    "tensorrt": 1.0,
}


class SkippedError(Exception):
    pass


def submit(group: SessionGroup, inputs: Arrays, version: Version | None = None) -> Callable[[], Request]:
    """A function that sends one request, which is packed already, and waits for its answer."""
    layout, data = pack(inputs)
    key, answers = layout.key, queue.SimpleQueue[list[Request]]()

    def send() -> Request:
        group.submit(Request(key, data, answers.put), version)
        if (request := answers.get(timeout=60)[0]).error:
            raise request.error
        return request

    return send


def error_of(request: Request, wanted: Arrays) -> Array:
    """Absolute up to 1, and relative above."""
    errors = []
    for tensor in request.results:
        got, expected = tensor.array(), wanted[tensor.name]
        if got.shape != expected.shape:
            raise ValueError(f"{tensor.name} has shape {got.shape} instead of {expected.shape}")
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        errors.append(np.where(same, 0, np.abs(got.astype(np.float64) - expected)).ravel() / scale)
    return np.concatenate(errors)


def tiled(inputs: Arrays) -> Arrays:
    rows = max(map(len, inputs.values()))
    return {name: np.repeat(array, rows, 0) if len(array) == 1 else array for name, array in inputs.items()}


def open_original(path: Path, provider: str = runtime.CPU[0], weights: Arrays | None = None) -> Any:
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if weights and tensor.name in weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    providers = list(dict([(provider, {}), runtime.CPU]).items())
    return runtime.open_session(model.SerializeToString(), runtime.session_options(), providers)


def answer(session: Any, inputs: Arrays) -> Arrays:
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))


class Bench:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags, self._random, self._backend = flags, np.random.default_rng(0), flags.backend
        self._tolerance = 1e-5 if flags.backend == "cpu" else 2e-3
        self._plan, self._original = cache(make_plan), cache(open_original)

    def speed(self) -> Checks:
        for name in ("rank", "dcn", "small"):
            yield name, partial(self._speed, name, self._backend)
        yield "sessions", self._sessions
        if self._backend != "cpu":
            yield "uncaptured", partial(self._variant, "rank", self._backend, cuda_graphs=False)
            yield "without TF32", partial(self._variant, "dcn", self._backend, tf32=False)

    def tests(self) -> Checks:
        yield "pytest", self._tests

    def wire(self) -> Checks:
        flags, cores = self._flags, usable_cores()
        wire = Wire(self._model("rank"), flags.table_rows, self._backend, flags.wire_seconds, self._tolerance)
        counts = flags.plain_processes or sorted({1, *(max(1, cores * quarters // 4) for quarters in (1, 2, 3))})
        yield "rank", partial(wire.compare, counts, flags.wire_bound_ms)

    def deltas(self) -> Checks:
        yield "rank", partial(self._deltas, self._backend)

    def tiers(self) -> Checks:
        mixed = {"emb.user_*": "ram", "emb.item_1*": "disk"}
        for name, tiers in (("ram", {"*": "ram"}), ("disk", {"*": "disk"}), ("mixed", mixed)):
            yield name, partial(self._variant, "rank", self._backend, table_tiers=tiers)
        yield "no hot rows", partial(self._variant, "rank", self._backend, table_tiers={"*": "ram"}, hot_rows_bytes=0)

    def precisions(self) -> Checks:
        for precision in ("int8",) if self._backend == "cpu" else ("fp16", "bf16"):
            yield precision, partial(self._variant, "dcn", self._backend, precision=precision)
        for precision in ("fp16", "int8"):
            yield f"tables in {precision}", partial(self._variant, "rank", self._backend, table_precision=precision)

    def exports(self) -> Checks:
        for path in self._exports():
            yield path.parent.name, partial(self._export, path, self._backend)

    def tensorrt(self) -> Checks:
        if reason := "the backend is cpu" if self._backend == "cpu" else why_no_tensorrt():
            raise SkippedError(reason)
        for name in ("rank", "dcn"):
            yield name, partial(self._speed, name, "tensorrt")
        yield "deltas", partial(self._deltas, "tensorrt")
        yield "fp16", partial(self._variant, "dcn", "tensorrt", precision="fp16")
        examples = tuple(Packed.of(self._request("dcn", 128)) for _ in range(CALIBRATION_REQUESTS))
        yield "int8", partial(self._variant, "dcn", "tensorrt", precision="int8", examples=examples)
        for path in self._exports():
            yield path.parent.name, partial(self._export, path, "tensorrt")

    def _exports(self) -> list[Path]:
        return sorted(path for folder in self._flags.exports for path in folder.glob("*/model.onnx"))

    def _model(self, name: str) -> Path:
        path: Path = self._flags.scratch / f"{name}.onnx"
        return path if path.exists() else workloads.write_model(name, path, self._flags.table_rows)

    def _request(self, name: str, candidates: int) -> Arrays:
        return workloads.make_request(name, self._random, self._flags.table_rows, candidates)

    def _serve(
        self, path: Path, backend: Any, shared: tuple[str, ...] = ("user_*",), **choices: Any
    ) -> closing[SessionGroup]:
        lowered = {name: choices.pop(name) for name in ("precision", "table_precision", "examples") if name in choices}
        rows = MAX_BATCH_ROWS if backend == "tensorrt" else None
        plan = self._plan(path, Brief(shared_inputs=shared, tensorrt_rows=rows, **lowered))
        if backend != "cpu" and (reason := why_cpu_only(plan)):
            raise SkippedError(reason)
        folders = dict.fromkeys(("state_dir", "cache_dir"), self._flags.scratch)
        options = GroupOptions(backend, max_batch_rows=MAX_BATCH_ROWS, max_queue_s=30, **folders, **choices)
        group = SessionGroup(Source(1, plan, read_export(path).tensors), options)
        group.start()
        return closing(group)

    def _errors(self, group: SessionGroup, name: str, original: Any, version: Version | None = None) -> Array:
        requests = [self._request(name, rows) for rows in self._flags.sizes]
        return np.concatenate([error_of(submit(group, r, version)(), answer(original, tiled(r))) for r in requests])

    def _verdict(self, group: SessionGroup, errors: Array) -> Result:
        worst, mean = float(errors.max()), float(errors.mean())
        passed = mean <= 0.01 if group.plan.lowering else worst <= self._tolerance
        exact_rows = sum(one.exact_rows for one in group.sessions)  # which the CPU answered instead
        passed = passed and exact_rows < sum(one.rows for one in group.sessions) / 2
        where = {"device": group.sessions[0].device, "exact_rows": exact_rows}
        return {"passed": passed, **where, "max_error": worst, "mean_error": mean}

    def _median_us(self, calls: Mapping[str, list[Callable[[], object]]]) -> dict[str, float]:
        """The contenders take turns, so that a drift of the machine touches each alike."""
        times: dict[str, list[float]] = {name: [] for name in calls}
        for _ in range(5):
            for name, functions in calls.items():
                functions[0]()
                for number in range(self._flags.calls // 5):
                    started = time.perf_counter()
                    functions[number % len(functions)]()
                    times[name].append(time.perf_counter() - started)
        return {name: round(statistics.median(seen) * 1e6, 1) for name, seen in times.items()}

    def _speed(self, name: str, backend: str) -> Result:
        path, started = self._model(name), time.monotonic()
        with self._serve(path, backend) as group:
            result: Result = {"load_s": round(time.monotonic() - started, 1)}
            bare = open_original(path, runtime.CPU[0] if backend == "cpu" else CUDA)
            for rows in (1,) if name == "small" else (128, MAX_BATCH_ROWS)[: 1 + (backend != "cpu")]:
                requests = [self._request(name, rows) for _ in range(16)]
                ours: list[Callable[[], Any]] = [submit(group, request) for request in requests]
                times = self._median_us({"us": ours, "bare_us": [partial(bare.run, None, tiled(r)) for r in requests]})
                result[f"{rows} candidates"] = times | {
                    "ratio": round(times["us"] / times["bare_us"], 3),
                    "in_session_us": round(statistics.median(send().compute_s for send in ours) * 1e6, 1),
                }
            if (name, backend) == ("rank", "cuda"):
                result["meets_target"] = result["128 candidates"]["ratio"] <= TARGET_RATIO
            return self._verdict(group, self._errors(group, name, self._original(path))) | result

    def _sessions(self) -> Result:
        """Requests a second from 16 callers, which shows what is gained by one session staging while another runs."""
        rates, errors, path, rounds = {}, [], self._model("rank"), self._flags.calls // 5
        for sessions in (1, 2, 3):
            with self._serve(path, self._backend, sessions=sessions) as group, ThreadPoolExecutor(16) as pool:
                senders, started = [submit(group, self._request("rank", 128)) for _ in range(16)], time.perf_counter()
                list(pool.map(lambda send: [send() for _ in range(rounds)], senders))
                rates[sessions] = round(len(senders) * rounds / (time.perf_counter() - started))
                errors.append(self._errors(group, "rank", self._original(path)))
        return self._verdict(group, np.concatenate(errors)) | {"qps_by_sessions": rates}

    def _tests(self) -> Result:
        """Those of the CUDA backend that need a GPU. With `--backend cpu`, the same ones on the stand-in."""
        chosen = "[host" if self._backend == "cpu" else "[gpu or on_a_gpu or kernels_compile"
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "full or not full", *GPU_TESTS]
        done = subprocess.run([*command, "-k", chosen], cwd=SOURCES[0], capture_output=True, text=True, check=False)
        output = (done.stdout + done.stderr).strip()
        summary = output.splitlines()[-1]
        passed = not done.returncode and "skipped" not in summary
        return {"passed": passed, "output": summary if passed else output[-4000:]}

    def _variant(self, name: str, backend: str, **choices: Any) -> Result:
        with self._serve(path := self._model(name), backend, **choices) as group:
            times = self._median_us({"us": [submit(group, self._request(name, 128)) for _ in range(16)]})
            layers = {"layers": group.plan.lowering.layers} if group.plan.lowering else {}
            return self._verdict(group, self._errors(group, name, self._original(path))) | times | layers

    def _deltas(self, backend: str) -> Result:
        """Callers go on while a delta grows a table and changes dense weights, and while another group loads."""
        path, size, table = self._model("rank"), self._flags.table_rows, "emb.item_0.weight"
        values = self._random.standard_normal((2 * size, 32), np.float32)
        dense = {"mlp.0.weight": read_export(path).array("mlp.0.weight") * np.float32(0.5)}
        originals = {1: self._original(path), 2: open_original(path, weights={table: values, **dense})}
        requests = [self._request("rank", rows) for rows in (1, 3, 8, 9, 17, 40, 128, 200)]
        wanted = [{n: answer(original, tiled(r)) for n, original in originals.items()} for r in requests]
        with self._serve(path, backend, sessions=2) as group, ThreadPoolExecutor(len(requests)) as pool:
            running, versions = True, {1: group.newest}

            def caller(request: Arrays, answers: Mapping[int, Arrays]) -> float:
                send, errors = submit(group, request), list[float]()
                while running or not errors:
                    errors.append(error_of(reply := send(), answers[reply.version or 0]).max())
                    time.sleep(0.005)
                return float(np.max(errors))

            errors = pool.map(caller, requests, wanted)
            try:
                started = time.monotonic()
                versions[2] = group.apply(2, 1, Delta({table: Rows(np.arange(2 * size), values, 2 * size)}, dense))
                result = {"apply_ms": round((time.monotonic() - started) * 1e3, 1), "rows": 2 * size}
                with self._serve(path, backend) as other:
                    loaded = {"loaded_meanwhile": other.sessions[0].device}
            finally:
                running = False
            grown = {**requests[4], "item_0": requests[4]["item_0"] + size}
            after = [self._errors(group, "rank", original, versions[number]) for number, original in originals.items()]
            after.append(error_of(submit(group, grown)(), answer(originals[2], tiled(grown))))
            return self._verdict(group, np.concatenate([list(errors), *after])) | result | loaded

    def _export(self, path: Path, backend: str) -> Result:
        """Beside model.onnx, inputs.npz may hold a request, and about.json may list `user_inputs`."""
        about, given = path.with_name("about.json"), path.with_name("inputs.npz")
        shared = tuple(json.loads(about.read_text()).get("user_inputs", ())) if about.exists() else ()
        with self._serve(path, backend, shared) as group:
            pairs: list[tuple[Arrays, Arrays]] = []
            pairs += [(s.inputs.arrays(), wanted) for s in group.plan.samples if (wanted := s.outputs.arrays())]
            if given.exists() and (inputs := dict(np.load(given))).keys() == {port.name for port in group.inputs}:
                pairs.append((inputs, answer(open_original(path), inputs)))
            errors = [error_of(submit(group, inputs)(), wanted) for inputs, wanted in pairs * 2]
            return self._verdict(group, np.concatenate(errors))


def run_part(flags: argparse.Namespace) -> None:
    """Appends a line for each check as it begins and as it ends, so that a crash loses nothing."""

    def record(name: str, result: Result) -> None:
        with (flags.scratch / f"{flags.part}.jsonl").open("a") as file:
            print(json.dumps({name: result}), file=file)

    try:
        for name, check in getattr(Bench(flags), flags.part)():
            record(name, {"passed": False, "error": "it did not end"})
            try:
                record(name, check())
            except SkippedError as reason:
                record(name, {"skipped": str(reason)})
            except Exception as error:
                traceback.print_exc()
                record(name, {"passed": False, "error": repr(error)})
    except SkippedError as reason:
        record("all", {"skipped": str(reason)})


def run_child(command: list[str], env: Mapping[str, str], limit_s: float) -> str | None:
    """Why it failed. What it has started ends with it, so as not to load the GPU during the next part."""
    with subprocess.Popen(command, env=env, start_new_session=True) as child:
        try:
            return f"it crashed, with status {child.returncode}" if child.wait(limit_s) else None
        except subprocess.TimeoutExpired:
            return f"its {limit_s:.0f} s ran out; raise --seconds, or run it alone with --only"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def run_parts(flags: argparse.Namespace, scratch: Path) -> bool:
    deadline = time.monotonic() + flags.seconds
    report: Result = {"backend": flags.backend, "onnxruntime": runtime.VERSION, "parts": {}}
    if flags.backend != "cpu":
        if reason := why_no_gpu():
            sys.exit(f"there is no usable GPU: {reason}")
        import cupy

        report["gpu"] = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")]))}
    for part in flags.only or PARTS:
        limit_s = max(0, min(deadline - time.monotonic(), flags.seconds * (1 if flags.only else PARTS[part])))
        command = [sys.executable, __file__, *sys.argv[1:], "--part", part, "--scratch", str(scratch)]
        failure = run_child(command, env, limit_s)
        lines = scratch / f"{part}.jsonl"
        results = report["parts"][part] = {}
        for line in lines.read_text().splitlines() if lines.exists() else ():
            results.update(json.loads(line))
        if failure:
            results["process"] = {"passed": False, "error": failure}
        for name, result in results.items():
            print(f"{part}, {name}: {json.dumps(result)}", flush=True)
        flags.out.write_text(json.dumps(report, indent=1))
    failed = [
        part for part, found in report["parts"].items() if not all(one.get("passed", True) for one in found.values())
    ]
    print(f"Parts that failed: {', '.join(failed) or 'none'}")
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--exports", type=Path, nargs="*", default=[], help="folders of NAME/model.onnx")
    parser.add_argument("--only", choices=list(PARTS), nargs="+")
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all parts together")
    parser.add_argument("--table-rows", type=int, default=20_000)
    parser.add_argument("--calls", type=int, default=500, help="for each median; at least 5")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 9, 128, 700, MAX_BATCH_ROWS + 1], help="to check")
    parser.add_argument("--wire-seconds", type=float, default=3, help="of each trial over gRPC")
    parser.add_argument("--wire-bound-ms", type=float, default=10, help="on p99")
    parser.add_argument("--plain-processes", type=int, nargs="+", help="by default 1, and up to 3/4 of the cores")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    if (flags := parser.parse_args()).part:
        return run_part(flags)
    for folder in flags.exports:
        if not any(folder.glob("*/model.onnx")):
            parser.error(f"--exports: {folder} has no NAME/model.onnx")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the running part is ended too
        signal.signal(number, signal.default_int_handler)
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-benchmark-") as scratch:
        sys.exit(not run_parts(flags, Path(scratch)))


if __name__ == "__main__":
    main()
