"""Through real servers."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pytest

from freshrank import Publisher
from freshrank_client import Client
from session_group.graph.export import mark_external
from tests.processor.serving import craft, filled, gain, row_delta, rows, shifted
from tests.support.calls import until
from tests.support.models import echo


def look_up(server, *ids, **options):
    with Client(server.grpc, retries=0) as client:
        answer = client.predict("m", {"id": np.array(ids)}, **options)
    return answer.version, answer["rows"][:, 0].tolist()


def get(address, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{path}") as response:
        return response.read().decode()


def freshrank(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "freshrank", *arguments, "--json"]))


def children(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        try:
            found += map(int, (task / "children").read_text().split())
        except OSError:
            continue
    return found


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def test_a_refusal_shows_in_the_log_the_metrics_and_the_admin_api(start, folder, publisher):
    with start(folder) as server:
        craft(folder, 2, 1, row_delta([0], [[np.nan] * 4]))
        (refusal,) = until(lambda: json.loads(get(server.admin, "/models/m"))["refusals"])
        assert (refusal["version"], refusal["cause"], "such as nan" in refusal["reason"]) == (2, "guard", True)
        assert server.log().count(f"version 2 is refused: {refusal['reason']}") == 1
        assert 'freshrank_model_refusals_total{cause="guard",model="m"} 1.0' in get(server.admin, "/metrics")
        assert (json.loads(get(server.http, "/v2/health/ready")), look_up(server, 0)) == ({"ready": True}, (1, [0]))


@pytest.mark.full
def test_a_rollback_reaches_every_replica_and_outlives_a_restart(start, folder, publisher):
    def check(server):
        with Client(server.grpc, retries=0) as client:
            client.wait_for_version("m", 6)
            answer = client.predict("m", {"id": np.array([0, 1])})
        assert (answer.version, answer["rows"][:, 0].tolist(), answer["dense"][0, 0]) == (6, [2, 4], 2)

    publisher.update(rows({0: 2}), weights=gain(2))
    with ExitStack() as stack:
        replicas = [stack.enter_context(start(folder)) for _ in range(2)]
        for step in (3, 4, 5):
            publisher.update(rows({0: step, 1: step}), weights=gain(step))
        until(lambda: all(look_up(server, 0) == (5, [5]) for server in replicas))
        assert freshrank("rollback", folder, "--to=2")["version"] == 6
        for server in replicas:
            check(server)
    with start(folder) as server:
        check(server)


@pytest.mark.full
def test_a_processor_killed_in_an_update_leaves_nothing_and_restarts_at_the_newest(start, folder, export, tmp_path):
    (publisher := Publisher(folder)).publish(export(shifted()))
    (temporary := tmp_path / "tmp").mkdir()
    env = {"FRESHRANK_DEVICE": "cpu", "FRESHRANK_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(temporary)}
    with start(folder, "--gateways=0", env=env) as server:
        until(lambda: not children(server.pid))
        publisher.update(weights={"offset": np.array([1])})
        (loader,) = until(lambda: children(server.pid))
        server.process.kill()
        until(lambda: has_ended(loader))
    publisher.update(rows({1: 3}))
    with start(folder, "--gateways=0", env=env) as server:
        assert look_up(server, 0, 1) == (3, [3, 8])
    assert list(temporary.iterdir()) == []


@pytest.mark.full
def test_a_server_whose_loader_is_killed_still_loads_the_version(start, folder, publisher, export):
    with start(folder, "--gateways=0") as server:
        until(lambda: not children(server.pid))
        publisher.publish(export(filled(77.5)), full=True)
        os.kill(until(lambda: children(server.pid))[0], 9)
        until(lambda: look_up(server, 0) == (2, [77.5]))
        assert ("the loader died" in server.log(), server.status()[0].refusals) == (True, ())


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_table_over_2_gib_goes_through_inspect_publish_and_serve(start, folder, tmp_path, request):
    size, width = 8_400_000, 64
    if shutil.disk_usage(tmp_path).free < 6 * 2**30:
        pytest.skip("needs 6 GiB of free disk")
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))
    model, path = echo(width=width), tmp_path / "m.onnx"
    table = model.graph.initializer[0]
    table.CopyFrom(onnx.TensorProto(name="table", dims=[size, width], data_type=onnx.TensorProto.FLOAT))
    mark_external(table, "table.bin", 0, size * width * 4)
    path.write_bytes(model.SerializeToString())

    def set_last_row(value):
        with (tmp_path / "table.bin").open("wb") as file:
            file.seek((size - 1) * width * 4)
            file.write(np.full(width, value, np.float32).tobytes())

    set_last_row(1)
    assert str(size) in json.dumps(freshrank("inspect", path))
    assert freshrank("publish", path, "--to", folder) == {"version": 1, "kind": "full"}
    with start(folder, timeout_s=600) as server:
        assert look_up(server, 0, size - 1) == (1, [0, 1])
        set_last_row(2)
        assert freshrank("publish", path, "--to", folder) == {"version": 2, "kind": "delta"}
        until(lambda: look_up(server, 0, size - 1) == (2, [0, 2]))
        assert server.status()[0].table_bytes < 1.1 * size * width * 4
