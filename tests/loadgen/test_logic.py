"""The parts that need no process: the tracker, the search, live figures, generated requests and specs."""

import numpy as np
import onnx
import pytest

from freshrank.loadgen import workloads
from freshrank.loadgen.driver.answers import Answer
from freshrank.loadgen.driver.live import Histogram, LiveStats
from freshrank.loadgen.driver.messages import Run, Tally, Tick
from freshrank.loadgen.driver.tracker import RequestTracker, TrackingRules
from freshrank.loadgen.report.result import Trial
from freshrank.loadgen.requests.generate import Recipe, draw_ids, generate
from freshrank.loadgen.samples import describe, gather
from freshrank.loadgen.scenarios.accuracy import difference, log_loss
from freshrank.loadgen.scenarios.audits import speed_up
from freshrank.loadgen.scenarios.search import PRECISION, best_rate, next_rate
from freshrank.loadgen.scenarios.verdict import judge
from freshrank.loadgen.spec import Spec
from freshrank.loadgen.target import open_target, parse_url
from session_group.errors import SettingsError
from tests.support import models


def test_the_tracker_ends_each_query_once_and_a_failure_only_at_its_timeout():
    now, sent, ended = [0], [], []
    tracker = RequestTracker(TrackingRules(timeout_s=5, window=2), sent.extend, ended.extend, lambda: now[0])
    tracker.issue([(10, 0), (11, 1), (12, 2)])
    assert len(sent) == 2
    tracker.finish([Answer(sent[0][0], "broken"), Answer(sent[1][0], None)])
    assert ([query for query, _ in ended], len(sent)) == ([11], 3)
    now[0] = 5
    tracker.expire()
    tracker.finish([Answer(sent[2][0], None)])
    assert sorted(query for query, _ in ended) == [10, 11, 12]
    assert (tracker.tally.answered, tracker.tally.errors, tracker.tally.lost) == (1, 1, 1)


@pytest.mark.parametrize("estimate", [100, 1000, 9000])
@pytest.mark.parametrize("peak", [None, 40, 950, 3000])
def test_the_search_closes_on_the_peak_from_a_poor_estimate(estimate, peak):
    trials = []
    while rate := next_rate(trials, estimate, 8, 10**6):
        trials.append(Trial(rate, rate <= (peak or 0), 0))
    if peak is None:
        assert best_rate(trials) is None
    else:
        assert peak / (PRECISION if peak > estimate / 50 else 1.5) <= best_rate(trials) <= peak


def test_the_generator_is_blamed_only_when_the_server_was_prompt_or_it_fell_behind(tmp_path):
    names = ["mean", "max", *(f"{percent}.00_percentile" for percent in (50, 90, 95, 99))]
    log = {f"result_{name}_latency_ns": 50e6 for name in names}

    def limited(scenario="server", bound_ms=10, server_ms=0, **tally):
        run, own = Run(scenario, (0,), {}, tmp_path), Histogram().milliseconds()
        return judge(
            run, Tally(issued=1000, answered=1000, elapsed_s=1, **tally), log, own, bound_ms, server_ms
        ).limited

    assert not limited(slow_trips=300, busy=0.3)
    assert limited(slow_trips=0, busy=0.3)
    assert limited(slow_trips=300, busy=0.98)
    assert limited(slow_trips=300, slow_starts=200, busy=0.3)
    assert not limited(slow_trips=300, slow_starts=200, busy=0.98, server_ms=11), "the server alone is over the bound"
    assert not limited(slow_trips=1000, slow_starts=200, busy=0.98), "no answer came in time"
    log["result_validity"] = "VALID"
    assert not limited(bound_ms=60, busy=0.98), "the rate that was asked for was sent"
    assert limited("single-stream", None, busy=0.7) and not limited("single-stream", None, busy=0.3)


@pytest.mark.parametrize(("scenario", "ending"), [("single-stream", "ss"), ("multi-stream", "ms")])
def test_a_stream_is_judged_by_the_early_stopping_estimate(scenario, ending, tmp_path):
    names = ["mean", "max", "mean_query", "max_query"]
    names += [f"{percent}.00_percentile{kind}" for percent in (50, 90, 95, 99) for kind in ("", "_per_query")]
    log = {f"result_{name}_latency_ns": 5e6 for name in names}
    log |= {"result_validity": "VALID", f"early_stopping_latency_{ending}": 12e6}
    run = Run(scenario, (0,), {}, tmp_path), Tally(issued=999, answered=999, elapsed_s=1), log
    assert "12.000 ms, over the bound" in judge(*run, Histogram().milliseconds(), 10).reasons[0]
    assert not judge(*run, Histogram().milliseconds(), 13).reasons


def test_live_percentiles_are_within_half_a_percent():
    seconds = np.random.default_rng(0).lognormal(-6, 1, 50_000)
    latency = Histogram().add(seconds[:9]).add(seconds[9:]).milliseconds()
    assert [latency.p50, latency.p99] == pytest.approx(1000 * np.percentile(seconds, [50, 99]), rel=0.006)


def test_the_running_average_starts_again_and_failures_are_not_throughput():
    live = LiveStats(reset_s=2)
    live.add(Tick(1, np.full(100, 0.1), 0))
    current, average = live.add(Tick(2, np.full(300, 0.1), 100))
    assert (current.qps, average.qps) == (200, 150)
    assert live.add(Tick(3, np.full(10, 0.002), 100))[1].mean_ms == 2


@pytest.mark.parametrize(("factor", "over"), [(1, False), (1.08, False), (1.4, True)])
def test_a_speed_up_counts_only_when_it_is_over_the_limit_beyond_chance(factor, over):
    new = np.arange(1024) % 2 == 0
    for seed in range(20):
        seconds = np.random.default_rng(seed).lognormal(-6, 0.6, 1024) / np.where(new, 1, factor)
        assert speed_up(new, seconds)[1] == over


def test_scores():
    labels = np.array([0, 0, 1, 1])
    assert log_loss(labels, np.zeros(4), logits=True) == pytest.approx(log_loss(labels, np.full(4, 0.5), logits=False))
    assert difference({"x": np.array([np.nan, 200.0])}, {"x": np.array([np.nan, 100.0])}) == 1
    assert difference({"x": np.array([np.nan])}, {"x": np.array([1.0])}) == difference({}, {"x": labels}) == np.inf


@pytest.mark.parametrize("exponent", [0.8, 1, 1.3])
def test_zipf_ids_are_in_range_and_fall_off_by_their_exponent(exponent):
    ids = draw_ids(np.random.default_rng(0), np.array(1000), (400_000,), exponent)
    counts = np.sort(np.bincount(ids))[::-1]
    assert ids.min() >= 0 and ids.max() < 1000
    assert counts[9] / counts[99] == pytest.approx(10**exponent, rel=0.2)


def test_generated_requests_follow_the_counts_and_share_the_user():
    recipes = [Recipe(name, "INT32", (-1,), np.array(50)) for name in ("user", "item")]
    requests = generate(
        recipes, {"user"}, workloads.WORKLOADS["rank-dlrmv2"].candidates, 3000, np.random.default_rng(0)
    )
    sizes = [len(request["item"]) for request in requests]
    assert {request["user"].shape for request in requests} == {(1,)}
    assert min(sizes) >= 100 and max(sizes) <= 700
    assert np.mean(sizes) == pytest.approx(270, abs=8)


def test_each_column_of_a_fused_input_gets_the_ids_that_it_takes(tmp_path):
    net = models.Net()
    ids = net.Add(net.input("x", np.int64, "batch", 2), net.constant([0, 90]))
    path = models.save(net.model(rows=net.Gather(net.weight("table", 100, 4), ids)), tmp_path / "fused.onnx")
    spec = Spec(target=str(path), samples=100)
    with open_target(spec, tmp_path) as target:
        requests = gather(spec, target, None, None).requests
    assert np.concatenate([request["x"] for request in requests]).max(axis=0).tolist() == [99, 9]


@pytest.mark.parametrize(("samples", "defeats"), [(20, False), (3000, True)])
def test_the_report_says_when_requests_are_too_few_to_defeat_caches(tmp_path, samples, defeats):
    spec = Spec(target="small", table_rows=10_000, samples=samples)
    with open_target(spec, tmp_path) as target:
        facts, notes = describe(gather(spec, target, None, None), target, cache_bytes=2**20)
    assert (facts.defeats_caches, bool(notes)) == (defeats, not defeats)


@pytest.mark.parametrize("name", ["small", "rank", "dcn"])
def test_workloads_run_on_onnx_runtime(tmp_path, name):
    path = workloads.write_model(name, tmp_path / "model.onnx", rows=30)
    onnx.checker.check_model(path)
    request = workloads.make_request(name, np.random.default_rng(0), rows=30, candidates=7, tiled=True)
    score = models.reference(path, request, broadcast=False)["score"]
    assert score.shape == (7, 1)
    assert len(np.unique(score)) == 7


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("localhost:8001/ctr", ("grpc", "localhost:8001", "ctr")),
        ("HTTP://[::1]:8000/v2/models/my%20model/infer", ("http", "[::1]:8000", "my model")),
        ("https://localhost/ctr", ("http", "localhost:443", "ctr")),
        ("grpcs://localhost:8001/ctr", ("grpc", "localhost:8001", "ctr")),
        ("http://localhost/ctr/", ("http", "localhost:80", "ctr")),
    ],
)
def test_urls(text, expected):
    assert parse_url(text, None, None) == expected


@pytest.mark.parametrize("text", ["ftp://localhost:21/ctr", "grpc://localhost/ctr", "localhost:1", "localhost:99999/a"])
def test_bad_urls(text):
    with pytest.raises(SettingsError):
        parse_url(text, None, None)


@pytest.mark.parametrize(
    "fields",
    [
        {"qps": float("nan")},
        {"qps": 10**6, "duration_s": 600},
        {"qps": 5, "scenario": "offline"},
        {"candidates": "9-3"},
        {"candidates": "1-5:7"},
        {"audit": True, "updates_per_second": 1},
        {"label": "clicked"},
        {"headers": {"a": "b\r\nc: d"}},
    ],
)
def test_bad_specs(fields):
    with pytest.raises(SettingsError):
        Spec(target="small", **fields)
