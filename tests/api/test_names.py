"""Models' names and paths: who may see them, and those that are not plain text."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.api import calls, models
from tests.api.calls import get, rank_body, request, wait_until

TOKEN = "predict-7f3a9c"
BEARER = {"authorization": f"Bearer {TOKEN}"}
LATIN_1, TWO_LINES = os.fsdecode("café".encode("latin-1")), "two\nlines\x1b[0m"
BROKEN = b"not a model"


def write(folder, name, export, version=1):
    (folder / name / str(version)).mkdir(parents=True)
    (folder / name / str(version) / "model.onnx").write_bytes(export)


@pytest.mark.parametrize("gateways", [0, 1])
def test_without_the_token_a_probe_says_only_whether_it_is_ready(start, tmp_path, gateways):
    def probe(address, path, headers=None):
        reply = request(address, "GET", path, None, headers)
        return reply.status, reply.json()

    write(tmp_path, "broken", BROKEN)
    env = start.keywords["env"] | {"FRESHRANK_TOKEN": TOKEN}
    with start(tmp_path, f"--gateways={gateways}", "--drain-delay-s=0", env=env, wait_ready=False) as server:
        wait_until(lambda: [model.state for model in server.status()] == ["failed"])
        for address in (server.http, server.admin):
            for headers in (None, {"authorization": "Bearer wrong"}):
                assert probe(address, "/v2/health/ready", headers) == (503, {"ready": False, "error": "not ready"})
            assert str(tmp_path) in probe(address, "/v2/health/ready", BEARER)[1]["error"]

        write(tmp_path, "secret", models.ranker().SerializeToString())
        wait_until(lambda: probe(server.http, "/v2/models/secret/ready") == (200, {"name": "secret", "ready": True}))
        for model, status, detail in (
            ("zzz", 404, "secret"),
            ("secret/versions/9", 404, "retains 1"),
            ("broken", 503, str(tmp_path)),
        ):
            path, name = f"/v2/models/{model}/ready", model.partition("/")[0]
            assert probe(server.http, path) == (503, {"name": name, "ready": False, "error": "not ready"})
            told = probe(server.http, path, BEARER)
            assert (told[0], detail in told[1]["error"]) == (status, True)
        for method in ("GET", "POST"):
            for path in ("/v2/models/zzz", "/v2/models/zzz/infer", "/api/predict/zzz", "/openapi.json", "/docs/zzz"):
                assert not re.search(rb"secret|broken", request(server.http, method, path).body)


@pytest.mark.parametrize(("gateways", "log_format"), [(0, "text"), (1, "json")])
@pytest.mark.full
def test_a_name_that_is_not_utf_8_fails_alone_and_every_name_stays_text(start, tmp_path, gateways, log_format):
    folder = tmp_path / LATIN_1
    for name in ("plain", LATIN_1, TWO_LINES):
        write(folder, name, models.ranker().SerializeToString())
    write(folder, TWO_LINES, BROKEN, version=2)
    with start(folder, f"--gateways={gateways}", f"--log-format={log_format}", "--drain-delay-s=0") as server:
        states = {"plain": "ready", "caf\\xe9": "failed", TWO_LINES: "ready"}
        assert {model["name"]: model["state"] for model in get(server.admin, "/models").json()} == states
        index = {model["name"]: model for model in request(server.http, "POST", "/v2/repository/index").json()}
        assert index.keys() == states.keys()
        assert "its name is not UTF-8" in index["caf\\xe9"]["reason"]
        for name, state in states.items():
            assert calls.Scrape(server).total("freshrank_model_state", model=name, state=state) == 1
        for address, path in (
            (server.admin, "/page/data"),
            (server.http, "/openapi.json"),
            (server.http, "/v2/models/stats"),
        ):
            assert get(address, path).status == 200
        for name in ("plain", "two%0Alines%1B%5B0m"):
            assert calls.post(server, name, rank_body(1)).status == 200
        assert calls.post(server, "caf%E9", rank_body(1)).status == 404
        log = server.log()
    assert "version 2 is refused" in log
    assert "\x1b" not in log
    for line in log.splitlines():
        assert json.loads(line)["time"] if log_format == "json" else re.match(r"\d{4}-\d\d-\d\dT", line), line


def test_inspect_spells_out_a_name_that_is_not_utf_8(start, tmp_path):
    write(tmp_path, LATIN_1, models.ranker().SerializeToString())
    command = [sys.executable, "-m", "freshrank", "inspect", "--json", tmp_path / LATIN_1]
    report = subprocess.run(command, check=True, capture_output=True, env=os.environ | start.keywords["env"])
    assert json.loads(report.stdout)["model"] == "caf\\xe9"
