import sys
from pathlib import Path

import pytest

from freshrank_client import Client
from tests.clients import toolchains, vectors
from tests.clients.drivers import drive
from tests.clients.stand_in import StandIn

SDKS = ["python", "asyncio", "go", "java"]


@pytest.fixture(scope="session")
def java():
    return toolchains.build_java()


@pytest.fixture(scope="session")
def go_driver(tmp_path_factory):
    return toolchains.build_go_driver(tmp_path_factory.mktemp("go"))


@pytest.fixture(scope="session")
def driver_command(request):
    """How to start one client's driver. Asking builds it, or skips the test."""
    python = [sys.executable, Path(__file__).with_name("python_driver.py")]
    return lambda sdk: {
        "python": lambda: [*python, "blocking"],
        "asyncio": lambda: [*python, "asyncio"],
        "go": lambda: [request.getfixturevalue("go_driver")],
        "java": lambda: [*request.getfixturevalue("java"), "freshrank.driver.Driver"],
    }[sdk]()


@pytest.fixture(scope="session", params=SDKS)
def driver(request, driver_command):
    with drive(request.param, driver_command(request.param)) as running:
        yield running


@pytest.fixture(scope="session")
def vector_server(start, tmp_path_factory):
    """The server that the vectors describe."""
    settings, home = vectors.VECTORS["server"], tmp_path_factory.mktemp("vectors")
    (home / "token").write_text(settings["token"])
    folder = vectors.write_repository(home / "models")
    flags = [f"--max-request-bytes={settings['max_request_bytes']}", f"--token-file={home / 'token'}"]
    with start(folder, *flags, "--drain-delay-s=0") as server:
        with Client(server.grpc, token=settings["token"]) as client:
            client.wait_for_version("ranker", vectors.publish_delta(folder))
        yield server


@pytest.fixture
def stand_in():
    """Starts stand-ins, which stop with the test."""
    started = []

    def start(*address):
        started.append(StandIn(*address))
        return started[-1]

    yield start
    for server in started:
        server.stop()
