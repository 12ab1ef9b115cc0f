"""Finds and runs the programs that the deployment tests need."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.calls import until

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/freshrank"


def tool(name):
    folders = [os.environ.get("PATH", ""), str(ROOT / ".tools/bin"), str(ROOT / ".tools/deploy/bin")]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(
        f"`{name}` is not on PATH, in .tools/bin or in .tools/deploy/bin"
    )


def attempt(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


@contextmanager
def background(command, log, is_up, env=None):
    with log.open("wb") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env or {}, cwd=log.parent)
    try:
        until(lambda: process.poll() is not None or is_up(), timeout_s=180)
        assert process.poll() is None, log.read_text()[-6000:]
        yield process
    finally:
        process.kill()
        process.wait()
