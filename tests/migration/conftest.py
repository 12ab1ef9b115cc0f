from functools import partial

import pytest

from freshrank.runtime.launch import launch


@pytest.fixture(scope="session")
def plans(tmp_path_factory):
    return str(tmp_path_factory.mktemp("plans"))


@pytest.fixture(scope="session")
def start(plans):
    return partial(launch, env={"FRESHRANK_CACHE_DIR": plans, "FRESHRANK_DEVICE": "cpu"})


@pytest.fixture(autouse=True)
def embedded_on_the_cpu(plans, monkeypatch):
    monkeypatch.setenv("FRESHRANK_CACHE_DIR", plans)
    monkeypatch.setenv("FRESHRANK_DEVICE", "cpu")
