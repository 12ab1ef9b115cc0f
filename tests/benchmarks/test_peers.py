import sys
from contextlib import contextmanager
from xml.etree import ElementTree

import msgspec
import numpy as np
import psutil
import pytest

from benchmarks import harness
from benchmarks.peers import chart, table, triton, wire
from benchmarks.peers.__main__ import main
from benchmarks.peers.arguments import parse
from benchmarks.peers.load import LEAST_QPS, score_difference, search
from benchmarks.peers.processes import PeerError, child, is_loopback
from benchmarks.peers.results import Comparison, Entry, Try, WorkloadResult, beaten_by, best_try
from benchmarks.peers.rounds import Effort, Rounds
from benchmarks.peers.servers import Server
from freshrank.loadgen.report.result import Trial
from freshrank.loadgen.scenarios.search import best_rate

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def comparison():
    entries = [
        Entry("freshrank", rounds={"cpu_us": [90, 100, 400], "peak_qps": [500], "memory_mib": [700]}),
        Entry("triton", rounds={"cpu_us": [200], "peak_qps": [600], "memory_mib": [700]}),
        Entry("mlserver", failure="it exited with status 1\nits log"),
    ]
    return Comparison("A <b> & c", "the command", [WorkloadResult("rank", 128, 20, entries, 100, 3)])


def test_a_loss_is_a_worse_median_in_the_direction_of_its_metric(comparison):
    workload = comparison.workloads[0]
    ours, theirs, _ = workload.entries
    assert beaten_by(workload, ours, "peak_qps") == ["triton"]
    assert [beaten_by(workload, ours, metric) for metric in ("cpu_us", "memory_mib", "p99_ms")] == [[], [], []]
    assert beaten_by(workload, theirs, "cpu_us") == []


def test_the_table_shows_spread_losses_and_failures(comparison):
    text = table.render(comparison)
    assert "100 (90-400) " in text
    assert "500 !" in text
    assert "loses on peak valid rate to triton" in text
    assert "failed: it exited with status 1\n" in text
    assert "not verified by MLCommons" in text


def bar_widths(root):
    outlines = [group[0].get("d").split() for group in root.iter(f"{SVG}g") if group.get("id", "").startswith("bar-")]
    return [float(words[4]) - float(words[1]) for words in outlines]  # M x y L x y ...


def test_the_chart_has_bars_to_scale_and_keeps_text_as_text(comparison):
    root = ElementTree.fromstring(chart.render(comparison))
    ours, theirs = bar_widths(root)
    assert theirs == pytest.approx(2 * ours, abs=0.2)
    assert {"A <b> & c", "failed", "Triton, Python backend"} <= {text.text for text in root.iter(f"{SVG}text")}


def test_saved_results_are_shown_and_drawn_again(comparison, tmp_path, capsys):
    (tmp_path / "saved.json").write_bytes(b"\xef\xbb\xbf" + msgspec.json.encode(comparison) + b"\r\n")
    main(["--from", str(tmp_path / "saved.json"), "--chart", str(tmp_path / "chart.svg")])
    assert "100 (90-400)" in capsys.readouterr().out
    assert len(bar_widths(ElementTree.parse(tmp_path / "chart.svg"))) == 2


@pytest.mark.parametrize("text", ["", "{}", "a table"])
def test_a_file_of_something_else_is_refused(text, tmp_path):
    (tmp_path / "saved.json").write_text(text)
    with pytest.raises(SystemExit, match="is not what --json prints"):
        main(["--from", str(tmp_path / "saved.json")])


def test_a_peer_gets_the_cheapest_of_its_fast_settings():
    tries = [Try({"n": 1}, 1000, 900), Try({"n": 2}, 950, 700), Try({"n": 3}, 500, 300)]
    assert best_try(tries).settings == {"n": 2}


@pytest.mark.parametrize(("count", "error"), [(4, 0.2), (12, 0.04)])
@pytest.mark.parametrize("peak", [400, 700, 900])
def test_the_search_nears_the_peak_within_its_trials(peak, count, error):
    trials = search(lambda qps: Trial(qps, qps <= peak, 1), 1000, count)
    assert len(trials) <= count
    assert (1 - error) * peak <= best_rate(trials) <= peak


def test_the_search_gives_up_before_its_trials_grow_long():
    trials = search(lambda qps: Trial(qps, False, 99), 200, 12)
    assert len(trials) < 12
    assert min(trial.qps for trial in trials) == LEAST_QPS


@pytest.mark.parametrize("wrong", [np.full((2, 1), 0.6), np.full((2, 1), np.nan), np.full(2, 0.5)])
def test_other_scores_fail_a_peer(wrong):
    right = np.full((2, 1), 0.5)
    assert score_difference([right + 1e-6], [right], 1e-5) == pytest.approx(1e-6)
    with pytest.raises(PeerError, match="its scores"):
        score_difference([right, wrong], [right, right], 1e-5)


def test_every_peer_gets_the_same_users_and_candidates():
    compact, repeated = (harness.make_requests("rank", 3, tiled=tiled) for tiled in (False, True))
    columns = wire.fitted(repeated, dict.fromkeys(repeated[0], 2))
    assert (columns[0]["user_0"].shape, columns[0]["dense"].shape) == ((128, 1), (128, 13))
    for one, other in zip(compact, columns, strict=True):
        assert all((one[name].ravel() == other[name].ravel()).all() for name in one)


def test_triton_batches_and_has_room_for_a_whole_request():
    for settings in triton.choices("rank"):
        assert settings["max_batch_size"] >= 2 * 128
        text = triton.config("rank", settings)
        assert "dynamic_batching" in text
        assert 'backend: "onnxruntime"' in text
        assert text.count("input {") == 41


def test_a_peer_that_cannot_start_is_recorded_and_sits_out(tmp_path):
    starts = []

    @contextmanager
    def start(folder, settings):
        starts.append(settings)
        with child([sys.executable, "-c", "raise SystemExit('no licence')"], tmp_path) as process:
            yield process.wait_for(lambda: False, "ready")

    server = Server(start, lambda _: [{"n": 1}, {"n": 2}, {"n": 3}])
    rounds = Rounds("small", tmp_path, ["triton"], {"triton": server}, Effort(0.1, 1, tries=2, loadgen_rounds=0))
    rounds.tune()
    rounds.run_round()
    assert starts == [{"n": 1}, {"n": 2}]
    assert "no licence" in rounds.result.entries[0].failure


def test_a_peer_is_ended_when_the_measurement_fails(tmp_path):
    with pytest.raises(KeyError), child([sys.executable, "-c", "import signal; signal.pause()"], tmp_path) as peer:
        raise KeyError
    assert not psutil.pid_exists(peer.process.pid)


def test_names_and_addresses_are_read_as_people_type_them():
    arguments = parse(["--workloads", "Rank, dcn,rank", "--peers=freshrank", "--triton-url=grpc://localhost:8001/"])
    assert (arguments.workloads, arguments.peers) == (["rank", "dcn"], ["freshrank", "triton-url"])
    assert arguments.triton_url == "localhost:8001"
    assert [is_loopback(host) for host in ("[::1]", "::ffff:127.0.0.1", "0.0.0.0", "::")] == [True, True, False, False]


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("--peers=kserve", "must be some of freshrank"),
        ("--rounds=0", "from 1 to 100"),
        ("--seconds=nan", "from 0.1 to 120"),
        ("--triton-url=localhost", "such as 127.0.0.1:8001"),
        ("--triton-pid=1", "needs --triton-url"),
        ("--chart=no/such/folder.svg", "a folder that exists"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_runs(word, advice, capsys):
    with pytest.raises(SystemExit):
        parse([word])
    assert advice in capsys.readouterr().err
