import os
from functools import partial

import pytest

from tests.support.s3 import s3_server, s3_url  # noqa: F401 - here, so that one server serves the whole run

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist a file stays on one worker, and so does each folder whose tests build in a shared place."""
    for item in items:
        together = item.path.parent if item.path.parent.name in ("clients", "deploy") else item.path
        item.add_marker(pytest.mark.xdist_group(f"{together.parent.name}.{together.stem}"))


@pytest.fixture(scope="session", autouse=True)
def _private_plan_cache(tmp_path_factory):
    """Tests neither read nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FRESHRANK_CACHE_DIR", str(tmp_path_factory.mktemp("plans")))
        yield


@pytest.fixture(scope="session")
def start(_private_plan_cache):
    """Starts a real server on the CPU. All of them share the run's plan cache."""
    from freshrank.runtime.launch import launch

    return partial(launch, env={"FRESHRANK_DEVICE": "cpu"}, timeout_s=120)
