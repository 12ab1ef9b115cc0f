"""Benchmarks of a running server that is not Freshrank."""

import socket
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from freshrank.loadgen.report.result import BenchmarkError, CancelledError
from session_group.errors import SettingsError
from tests.loadgen.peer import IDS, serving, true_score
from tests.support.calls import until


def drivers():
    return [child for child in psutil.Process().children() if "freshrank.loadgen.driver.process" in child.cmdline()]


@pytest.mark.parametrize("protocol", ["grpc", "http-json"])
def test_a_server_run_is_loadgens_own_and_carries_parameters_and_headers(bench, protocol):
    with serving() as peer:
        url, told = peer.grpc if protocol == "grpc" else peer.http, []
        extras = {"parameters": {"priority": 9, "label": "trial"}, "headers": {"X-Token": "secret"}}
        result = bench(url, protocol=protocol, progress=told.append, **extras)
    assert result.valid, result.reasons
    assert result.requests.issued == result.requests.answered >= 459
    assert result.candidates_per_s == pytest.approx(4 * result.qps, rel=0.01)
    assert peer.seen[0] == extras["parameters"]
    assert peer.seen[1]["x-token"] == "secret"
    assert "Result is : VALID" in next(Path(result.loadgen.logs).glob("*/mlperf_log_summary.txt")).read_text()
    assert "secret" not in Path(result.loadgen.logs, "result.json").read_text()
    assert told[-1].answered == result.requests.answered < peer.calls, "the warm-up is sent and not counted"
    assert result.samples.defeats_caches is None


@pytest.mark.parametrize(("scenario", "in_flight"), [("single-stream", 1), ("multi-stream", 8), ("offline", 5)])
@pytest.mark.full
def test_each_unpaced_scenario_keeps_its_own_number_in_flight(bench, scenario, in_flight):
    with serving(delay_s=0.002) as peer:
        result = bench(peer.grpc, scenario=scenario, concurrency=5, duration_s=0.3)
    assert result.valid, result.reasons
    assert in_flight // 2 < peer.most_in_flight <= in_flight
    assert result.latency_ms.p50 >= 2


@pytest.mark.full
def test_several_processes_send_for_one_loadgen(bench):
    with serving() as peer:
        result = bench(peer.grpc, processes=2)
    assert result.valid, result.reasons
    assert result.generator.processes == 2


@pytest.mark.parametrize("protocol", ["grpc", "http-json"])
@pytest.mark.full
def test_errors_and_a_lost_answer_end_in_an_invalid_run_and_are_never_fast(bench, protocol):
    with serving(fails=lambda number: number % 50 == 1, hangs=lambda number: number == 200) as peer:
        url = peer.grpc if protocol == "grpc" else peer.http
        result = bench(url, protocol=protocol, timeout_s=2, latency_ms=1500)
    assert not result.valid
    assert result.requests.lost >= 1
    assert result.requests.errors >= 8
    assert result.requests.answered + result.requests.errors + result.requests.lost == result.requests.issued
    assert result.latency_ms.p99 >= 2000
    assert "out of luck" in result.reasons[0]


@pytest.mark.full
def test_an_offline_run_ends_when_the_server_falls_silent(bench):
    silent = threading.Event()
    with serving(hangs=lambda _: silent.is_set()) as peer:
        result = bench(
            peer.grpc,
            scenario="offline",
            concurrency=4,
            timeout_s=1,
            progress=lambda progress: progress.phase == "measuring" and silent.set(),
        )
    assert not result.valid
    assert result.requests.lost == result.requests.issued > 12


def test_a_missed_bound_is_the_reason(bench):
    with serving(delay_s=0.01) as peer:
        result = bench(peer.grpc, latency_ms=5)
    assert not result.valid
    assert "over the bound of 5 ms" in result.reasons[0]
    assert not result.generator.limited and "generator" not in str(result.notes)


def test_requests_are_tried_first_and_the_error_says_what_to_change(bench):
    with serving() as peer:
        with pytest.raises(BenchmarkError, match=r"out of range.*--id-range"):
            bench(peer.grpc, id_ranges={"*": 10**9})
        with pytest.raises(BenchmarkError, match="needs --tile"):
            bench(peer.grpc, shared_inputs=("user",))
        with pytest.raises(BenchmarkError, match="--protocol http-json"):
            bench(peer.http)
        assert peer.calls == 0
        assert bench(peer.grpc, shared_inputs=("user",), tile=True, scenario="single-stream", duration_s=0.1).valid


def test_a_wrong_model_or_address_is_named(bench):
    with serving() as peer, pytest.raises(BenchmarkError, match="NOT_FOUND"):
        bench(peer.grpc, model="other")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for scheme in ("grpc", "http"):
            with pytest.raises(BenchmarkError, match=str(closed.getsockname()[1])):
                bench(f"{scheme}://127.0.0.1:{closed.getsockname()[1]}/peer")


def test_a_search_ends_with_an_error_once_the_server_answers_nothing(bench):
    broken = threading.Event()
    with serving(fails=lambda _: broken.is_set()) as peer, pytest.raises(BenchmarkError, match="no longer answers"):
        bench(
            peer.grpc,
            qps=None,
            latency_ms=500,
            timeout_s=1,
            progress=lambda progress: progress.phase == "searching" and broken.set(),
        )


def test_cancelling_stops_the_load_and_leaves_no_process(bench):
    cancel = threading.Event()
    with serving() as peer, pytest.raises(CancelledError):
        bench(peer.grpc, duration_s=200, cancel=cancel, progress=lambda progress: progress.answered and cancel.set())
    assert not drivers()


def test_a_killed_generator_is_an_error_not_a_wait(bench):
    def kill(progress):
        for driver in drivers() if progress.answered else ():
            driver.kill()
            until(lambda driver=driver: driver.status() == psutil.STATUS_ZOMBIE)

    with serving() as peer, pytest.raises(BenchmarkError, match="load generator has gone"):
        bench(peer.grpc, duration_s=200, progress=kill)


def test_accuracy_mode_sends_each_request_once_and_scores_it(bench):
    random = np.random.default_rng(0)
    requests = [{"user": np.zeros(5, int), "item": random.integers(1, IDS, size=5)} for _ in range(60)]
    labels = [random.random(5) < request["item"] / IDS for request in requests]
    with serving() as peer:
        result = bench(peer.grpc, requests, labels, accuracy=True)
        with pytest.raises(SettingsError, match="needs labels"):
            bench(peer.grpc, requests, accuracy=True)
    truth, scores = np.concatenate(labels), np.concatenate([true_score(**request) for request in requests])
    pairs = scores[truth][:, None] - scores[~truth]
    assert result.requests.issued == 60
    assert result.accuracy.auc == pytest.approx(((pairs > 0) + (pairs == 0) / 2).mean())
    assert result.accuracy.log_loss == pytest.approx(-np.log(np.where(truth, scores, 1 - scores)).mean(), rel=1e-5)


@pytest.mark.parametrize(("trouble", "valid"), [("hangs", True), ("fails", False)])
def test_accuracy_mode_asks_again_for_an_answer_that_is_late_but_not_for_an_error(bench, trouble, valid):
    requests = [{"user": np.zeros(2, int), "item": np.array([number, 500])} for number in range(20)]
    with serving(**{trouble: lambda number: number == 10}) as peer:
        result = bench(peer.grpc, requests, [np.array([0, 1])] * 20, accuracy=True, qps=None, latency_ms=9, timeout_s=2)
    assert (result.valid, result.requests.answered) == (valid, 19 + valid)


def cheap_when_busy(peer, user, item):
    return true_score(user, item).round(1) if peer.in_flight > 1 else true_score(user, item)


@pytest.mark.parametrize(
    ("behaviour", "failed"),
    [
        ({}, set()),
        ({"score": cheap_when_busy}, {"answers"}),
        ({"caches": lambda peer: True}, {"caching"}),
        pytest.param({"caches": lambda peer: peer.in_flight > 1}, {"caching"}, marks=pytest.mark.full),
    ],
    ids=["honest", "rounds under load", "caches", "caches under load"],
)
@pytest.mark.full
def test_audits_catch_the_server_that_cheats_and_only_that(bench, behaviour, failed):
    with serving(delay_s=0.015, **behaviour) as peer:
        result = bench(peer.grpc, audit=True, samples=128)
    assert {audit.name for audit in result.audits if not audit.passed} == failed, result.audits
    assert result.valid == (not failed)


@pytest.mark.full
def test_percentiles_agree_with_a_known_delay(bench):
    # The delays are far above the noise of a busy machine, which can only add to them.
    with serving(delay_s=lambda number: 0.8 if number % 40 == 0 else 0.4 if number % 5 == 0 else 0.1) as peer:
        result = bench(peer.grpc, qps=100, duration_s=8)
    latency = result.latency_ms
    assert 100 <= latency.p50 < 160
    assert 400 <= latency.p90 < 480
    assert 800 <= latency.p99 < 950
    assert result.qps == pytest.approx(100, rel=0.2)


@pytest.mark.full
def test_latency_counts_from_the_scheduled_time_when_the_generator_stalls(bench):
    stalled = []

    def stall(progress):
        if progress.answered and not stalled:
            stalled.extend(drivers())
            stalled[0].suspend()
            threading.Timer(1.5, stalled[0].resume).start()

    with serving() as peer:
        result = bench(peer.grpc, qps=100, duration_s=6, latency_ms=1000, progress=stall)
    assert result.latency_ms.p99 > 1300
    assert not result.valid


@pytest.mark.full
def test_the_peak_and_the_offline_rate_agree_with_a_known_capacity(bench):
    # With 100 calls a second at most, a queue stays under a second until the rate is close to that.
    with serving(service_s=0.01) as peer:
        peak = bench(peer.grpc, qps=None, latency_ms=500, duration_s=8)
        offline = bench(peer.grpc, scenario="offline", duration_s=3)
    assert peak.valid, peak.reasons
    assert 75 <= peak.target_qps <= 112, peak.search
    assert any(not trial.valid for trial in peak.search)
    assert 85 <= offline.qps <= 101
