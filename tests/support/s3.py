"""A real S3 server for tests. Ask for `s3_url`."""

import os
import secrets

import pytest

from benchmarks.s3_server import BUCKET, MISSING, find_weed, free_ports, seaweedfs

__all__ = ["free_ports", "s3_server", "s3_url"]


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if (weed := find_weed()) is None:
        pytest.skip(MISSING)
    with seaweedfs(weed, tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture
def s3_url(s3_server, monkeypatch):
    """An empty prefix, with the environment set up for it, here and in child processes."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{secrets.token_hex(8)}"
