"""The CPU image itself: built from the Dockerfile, and run as its own user."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest

from freshrank import Publisher
from freshrank_client import Client
from tests.deploy.buildah import IMAGE, build_cpu_image, buildah
from tests.deploy.tools import attempt, background, run
from tests.support import models
from tests.support.s3 import free_ports

pytestmark = [pytest.mark.full, pytest.mark.timeout(2400)]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buildah")
    build_cpu_image(folder)
    yield buildah(folder)
    shutil.rmtree(folder)  # several GB


@pytest.fixture(scope="module")
def container(command):
    return run(*command, "from", "--pull-never", IMAGE).strip()


def test_the_entry_point_serves_as_its_own_user_on_the_native_transport(command, container, tmp_path):
    Publisher(tmp_path / "models/ctr").publish(models.save(models.ranker(), tmp_path / "ctr.onnx"))
    run("chmod", "-R", "a+rX", tmp_path / "models")
    config = json.loads(run(*command, "inspect", "--type=image", IMAGE))["Docker"]["config"]
    ports = dict(zip(("HTTP", "GRPC", "ADMIN"), free_ports(3), strict=True))
    variables = [f"--env=FRESHRANK_{name}_PORT={port}" for name, port in ports.items()]
    variables += ["--env=FRESHRANK_HOST=127.0.0.1", "--env=NUMBA_DEBUG_CACHE=1", "--env=PYTHONUNBUFFERED=1"]
    inside = [*command, "run", "--isolation=chroot", *variables, f"--volume={tmp_path}/models:/models:ro", container]
    start, log = [*inside, *config["Entrypoint"], *config["Cmd"]], tmp_path / "log"

    def is_healthy():
        return attempt(*inside, *config["Healthcheck"]["Test"][1:]).returncode == 0

    with background(start, log, is_healthy, {"PATH": os.environ["PATH"]}) as process:
        children = psutil.Process(process.pid).children(recursive=True)
        servers = [each for each in children if each.name().startswith(("freshrank", "python"))]
        try:
            assert {each.uids().effective for each in servers} == {10001}
            request = models.ranking_request()
            with Client(f"127.0.0.1:{ports['GRPC']}") as client:
                scores = client.predict("ctr", request)["score"]
        finally:
            servers[0].terminate()
        assert process.wait(60) == 0
    np.testing.assert_allclose(scores, models.reference(models.ranker(), request)["score"], atol=1e-5)
    assert "gRPC transport: native" in log.read_text()
    assert "[cache] data loaded" in log.read_text()
    assert "[cache] data saved" not in log.read_text()


def test_kernels_that_only_some_models_need_are_compiled_too(command, container):
    folder = Path(run(*command, "mount", container).strip(), "opt/freshrank/kernels")
    assert {"driver", "fill", "join_kernel", "namespace"} <= {
        path.name.partition(".")[0] for path in folder.rglob("*.nbc")
    }


def test_it_has_the_clients_for_valkey_and_kafka(command, container):
    run(*command, "run", "--isolation=chroot", container, "python", "-c", "import confluent_kafka, hiredis, redis")


def test_freshrank_adds_less_than_a_gigabyte_to_the_base(command, container, capsys):
    root = run(*command, "mount", container).strip()
    whole, own = (int(run("du", "-sb", path).split()[0]) for path in (root, f"{root}/opt/freshrank"))
    with capsys.disabled():
        print(f"\nThe CPU image holds {whole / 1e6:.0f} MB, of which {own / 1e6:.0f} MB are in /opt/freshrank.")
    assert own < 1e9
