import pytest

from freshrank.loadgen.benchmark import run_benchmark
from freshrank.loadgen.spec import Spec
from tests.loadgen.peer import IDS


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "loadgen-cache"))


@pytest.fixture
def bench():
    """A short run whose bound is so wide that the machine's speed does not decide the verdict."""

    def run(target, given=None, labels=None, progress=None, cancel=None, **fields):
        defaults = {"duration_s": 0.5, "warmup_s": 0.1, "timeout_s": 60, "samples": 256}
        if fields.get("scenario", "server") == "server":
            defaults |= {"qps": 400, "latency_ms": 30_000}
        if str(target).endswith("/peer"):
            defaults |= {"id_ranges": {"*": IDS}, "candidates": "4"}
        spec = Spec(target=str(target), **defaults | fields)
        return run_benchmark(spec, requests=given, labels=labels, progress=progress, cancel=cancel)

    return run
