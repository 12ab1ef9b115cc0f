"""KServe's unmodified clients, in one process with our packages."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from tests.api import models

KSERVE_VERSION = "0.21.0"
HERE = Path(__file__).parent

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def python():
    """KServe pins old versions of much, so it has a venv of its own."""
    venv = HERE.parents[1] / f".tools/kserve-{KSERVE_VERSION}"
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", f"kserve=={KSERVE_VERSION}"], check=True)
        (venv / "installed").touch()
    return venv / "bin/python"


@pytest.mark.parametrize("order", [1, -1])
def test_both_clients_work_whichever_is_imported_first(python, server, order):
    modules = ["freshrank_client", "freshrank.api.grpc.server", "kserve"][::order]
    command = [
        python,
        "-P",
        HERE / "kserve_caller.py",
        sysconfig.get_path("purelib"),
        server.http,
        server.grpc,
        *modules,
    ]
    output = subprocess.check_output(command, env=os.environ | {"no_proxy": "127.0.0.1"})
    result = json.loads(output.splitlines()[-1])
    assert (result["probes"], result["ids"]) == ([True] * 7, ["k"] * 4)
    np.testing.assert_allclose(result["scores"], [models.scores([3, 4])] * 7, rtol=1e-6)
