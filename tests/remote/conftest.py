import pytest

from benchmarks.valkey_server import MISSING, ValkeyServer, find_valkey
from tests.processor.conftest import export, folder, plans, publisher, serve, serving  # noqa: F401


@pytest.fixture(scope="session")
def program():
    return find_valkey() or pytest.skip(MISSING)


@pytest.fixture
def valkey(program, tmp_path):
    with ValkeyServer(program, tmp_path / "valkey") as server:
        yield server
