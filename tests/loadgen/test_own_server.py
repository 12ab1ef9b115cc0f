"""Benchmarks that start Freshrank on a model's path, and the command itself."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from freshrank import Publisher
from freshrank.loadgen.report.summary import summary
from freshrank.runtime.launch import launch
from session_group.errors import SettingsError
from tests.support import models

CASES = Path(__file__).parents[3] / "shared" / "cases"
COMMAND = [sys.executable, "-m", "freshrank", "bench"]


@pytest.fixture
def export(tmp_path):
    return models.save(models.ranker(), tmp_path / "ctr.onnx")


def command(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=240)


def test_the_command_prints_only_json(export):
    flags = ["--scenario", "Server", "--qps", 400, "--latency-ms", 30_000, "--duration", 1, "--warmup", 0.1, "--json"]
    done = command(export, *flags, "--set", "shared_inputs=user_id,history", "--gateways", 0, "--device", "cpu")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["valid"] is True
    assert result["qps"] > 0
    assert 0 < result["latency_ms"]["p50"] <= result["latency_ms"]["p90"] <= result["latency_ms"]["p99"]
    assert result["stages_ms"].keys() == {"queue", "compute", "server_other", "transport", "generator"}
    assert result["per_unit"]["unit"] == "core"
    assert result["model"]["checksum"]
    assert result["loadgen"]["version"]
    assert "Result not verified by MLCommons Association" in result["disclaimer"]


@pytest.mark.full
def test_an_invalid_run_exits_non_zero_and_says_why():
    flags = ["--qps", 500, "--latency-ms", 0.001, "--duration", 0.2, "--warmup", 0, "--protocol", "in_process"]
    done = command("small", "--table-rows", 100, "--samples", 64, *flags)
    assert done.returncode == 1
    assert "INVALID" in done.stdout
    assert "over the bound of 0.001 ms" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing.onnx"], "no file, folder, URL or workload"),
        (["small", "--qps", "0"], "qps is 0.0; it must be from"),
        (["small", "--scenario", "sever"], 'did you mean "server"'),
        (["small", "--tls-ca", "ca.pem"], "--tls-ca is for a running server's URL"),
        (["small", "--id-range", "many"], "--id-range takes"),
    ],
)
def test_bad_flags_are_named(arguments, message):
    done = command(*arguments)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.full
def test_no_process_outlives_an_interrupted_run(export, ending, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    arguments = [*COMMAND, str(export), "--qps=20", "--duration=100", "--warmup=0", "--processes=2"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if line.startswith("measuring"))
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(ending)
    assert len(children) >= 4
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in psutil.wait_procs(children, 5)[1])
    if ending == signal.SIGKILL:
        assert list(tmp_path.glob("freshrank-scratch-*/payloads"))
        command("nothing.onnx")  # any later run sweeps
    assert not list(tmp_path.glob("freshrank-scratch-*/*"))


@pytest.mark.parametrize("protocol", ["grpc", "in-process"])
@pytest.mark.full
def test_tables_go_on_disk_with_a_state_folder(export, tmp_path, protocol):
    flags = [export, "--accuracy", "--samples=8", "--set=table_tiers={item: disk}", f"--protocol={protocol}"]
    assert "only if --state-dir is given" in command(*flags).stderr
    done = command(*flags, "--state-dir", tmp_path / "state")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("protocol", ["http", "in-process"])
def test_accuracy_on_a_table_reaches_fp32(bench, export, tmp_path, protocol):
    random = np.random.default_rng(0)
    lines = ["request,user_id,history,item_id,price,clicked"]
    for row in range(120):
        user = row // 6
        history = " ".join(map(str, range(1 + user % 3)))
        lines.append(f"r{user},{user},{history},{random.integers(80)},{random.random():.3f},{random.integers(2)}")
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    file = {"requests": str(tmp_path / "rows.csv"), "label": "clicked", "group_by": "request"}
    result = bench(export, accuracy=True, protocol=protocol, **file)
    assert result.valid, result.reasons
    assert (result.samples.count, result.samples.mean_candidates) == (20, 6)
    assert result.accuracy.fp32_share == pytest.approx(1, abs=1e-3)
    assert result.accuracy.fp32_max_difference < 1e-5
    assert "of that AUC reached" in summary(result)


@pytest.mark.parametrize(
    "protocol",
    ["grpc", pytest.param("http", marks=pytest.mark.full), pytest.param("in-process", marks=pytest.mark.full)],
)
@pytest.mark.full
def test_accuracy_gets_its_verdict_from_a_server_that_it_overloads(bench, protocol):
    server = {"overrides": ("max_queued_requests=1", "sessions=1"), "table_rows": 100}
    result = bench("rank", accuracy=True, protocol=protocol, qps=None, candidates="500", samples=32, **server)
    assert result.valid, result.reasons
    assert (result.requests.issued, result.requests.answered) == (32, 32)
    assert result.accuracy.fp32_max_difference < 1e-4
    assert any("sent again" in note for note in result.notes)


@pytest.mark.full
def test_a_running_server_is_measured_by_address_and_held_to_a_reference(bench, export, tmp_path):
    requests = [models.ranking_request(seed, candidates=16) for seed in range(30)]
    labels = [models.reference(export, one)["logit"].ravel() > 0 for one in requests]
    other = models.save(models.ranker(seed=1), tmp_path / "other" / "ctr.onnx")
    with launch(other, "--drain-delay-s=0") as server:
        timed = bench(f"grpc://{server.grpc}", requests, model="ctr", admin=server.admin)
        judged = bench(f"http://{server.http}/ctr", requests, labels, accuracy=True, reference=str(export))
    assert timed.valid, timed.reasons
    assert timed.stages_ms["compute"] > 0
    assert judged.accuracy.fp32_auc == 1
    assert "under the target of 99.00%" in judged.reasons[0]


@pytest.mark.full
def test_updates_go_to_a_copy_of_a_keyed_model_and_are_timed(bench, export, tmp_path):
    folder = tmp_path / "models" / "ctr"
    with Publisher(folder) as publisher:
        publisher.publish(export, keys={"user_id": [f"user {number}" for number in range(50)]})
        publisher.update(rows={"item": ([3], np.ones((1, 8), np.float32))})
    (folder / "config.yaml").write_text("shared_inputs: [user_id, history]")
    before = sorted(folder.rglob("*"))
    result = bench(folder.parent, updates_per_second=5, duration_s=3, qps=200, candidates="2-9")
    assert result.requests.answered == result.requests.issued
    assert result.freshness.published >= result.freshness.served >= 2
    assert result.freshness.lag_ms.p50 > 0
    assert sorted(folder.rglob("*")) == before


def test_a_repository_of_several_models_needs_a_name(bench, tmp_path):
    for name in ("first", "second"):
        models.save(models.ranker(), tmp_path / name / "1" / "model.onnx")
    with pytest.raises(SettingsError, match=r'--model; there are: "first", "second"'):
        bench(tmp_path)


@pytest.mark.full
@pytest.mark.skipif(not CASES.is_dir(), reason="the real exports are not beside the repository")
@pytest.mark.parametrize("case", sorted(path.parent.name for path in CASES.glob("*/model.onnx")))
def test_real_exports_need_no_request_file(bench, case):
    result = bench(CASES / case / "model.onnx", accuracy=True, qps=None, candidates="2-20")
    assert result.valid, result.reasons
    assert result.accuracy.fp32_max_difference < 1e-4
    assert result.samples.distinct == 256


def test_a_table_of_rows_for_a_model_that_shares_some_columns(tmp_path):
    net = models.Net()
    export = models.save(
        net.model(y=net.linear("head", net.input("x", np.float32, "batch", 4), 4, 1)), tmp_path / "m.onnx"
    )
    np.savez(tmp_path / "rows.npz", x=np.random.default_rng(0).random((300, 4), np.float32))
    flags = ["--requests", tmp_path / "rows.npz", "--accuracy", "--protocol", "in_process", "--json"]
    done = command(export, *flags, "--set", 'shared_inputs=["x[:, 0:2]"]')
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["requests"]["answered"] > 0
