"""`freshrank sync` as a process, and stores with passwords, TLS and a model's folder on S3."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
import trustme

from benchmarks.s3_server import free_ports
from benchmarks.valkey_server import ValkeyServer
from freshrank import Publisher
from freshrank.config.model import ModelSettings, parse_config, parse_overrides
from freshrank_client import Client
from session_group.errors import SettingsError
from tests.processor.serving import rows
from tests.remote.stores import namespaces, remote, sync, value_keys
from tests.support.calls import until
from tests.support.models import echo


def command(folder, url, *flags):
    return [sys.executable, "-m", "freshrank", "sync", str(folder), "--to", url, "--lag-versions=0", *flags]


def run(*arguments, **environment):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, env=os.environ | environment, timeout=120
    )


@contextmanager
def following(folder, url):
    with subprocess.Popen(command(folder, url, "--follow", "--json"), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_it_follows_refuses_a_second_writer_and_stops_cleanly(valkey, folder, publisher):
    with following(folder, valkey.url) as first:
        assert json.loads(first.stdout.readline()) == {"base": 1}
        second = run(folder, valkey.url)
        assert second.returncode == 1 and "another `freshrank sync` is writing" in second.stderr
        publisher.update(rows({1: 5}))
        assert json.loads(first.stdout.readline()) == {"base": 2}
        first.terminate()
        assert first.wait(30) == 0
    assert not valkey.client.keys("freshrank:writer:*")


@pytest.mark.full
def test_a_killed_fill_goes_on_where_it_was(valkey, folder, export, serve):
    count = 1_000_000
    with Publisher(folder) as publisher:
        publisher.publish(export(echo(count)))
    with following(folder, valkey.url):
        until(lambda: valkey.client.dbsize() > count // 2)
    written, before = valkey.client.dbsize(), valkey.client.info("commandstats")["cmdstat_mset"]["calls"]
    assert written < count
    assert json.loads(run(folder, valkey.url, "--json").stdout) == {"base": 1}
    assert valkey.client.info("commandstats")["cmdstat_mset"]["calls"] < 2.2 * before
    assert len(value_keys(valkey.client)) == count and len(namespaces(valkey.client)) == 1
    ids = np.arange(0, count, 7)
    np.testing.assert_array_equal(serve(folder, *remote(valkey)).ask({"id": ids})["rows"][:, 0], ids * 4)


@pytest.mark.full
def test_a_password_and_tls_work_and_the_password_is_never_shown(program, tmp_path, folder, publisher, start):
    authority, [port], password = trustme.CA(), free_ports(1), "s3cr3t/@word"
    authority.cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "own.pem")
    tls = "--tls-port", port, "--tls-cert-file", own, "--tls-key-file", own, "--tls-auth-clients", "no"
    plain = f"rediss://127.0.0.1:{port}?ssl_ca_certs={trusted}"
    with ValkeyServer(program, tmp_path / "valkey", *map(str, tls), password=password):
        wrong = run(folder, plain, FRESHRANK_REMOTE_PASSWORD="s3cr3t")
        assert "wants another password" in wrong.stderr and "s3cr3t" not in wrong.stderr
        assert "certificate" in run(folder, plain.partition("?")[0], FRESHRANK_REMOTE_PASSWORD=password).stderr
        assert run(folder, plain, FRESHRANK_REMOTE_PASSWORD=password).stdout == "the base is version 1\n"
        url = plain.replace("//", "//:s3cr3t%2F%40word@")
        with start(folder, overrides=remote(url)) as server, Client(server.grpc) as client:
            assert client.predict("m", {"id": np.array([2])})["rows"][0, 0] == 8
            pages = [httpx.get(f"http://{server.admin}/{page}").text for page in ("models", "metrics")]
            assert f"rediss://127.0.0.1:{port}" in pages[0]
            assert 'freshrank_hot_rows_hits_total{model="m",part="tables"}' in pages[1]
            files = [path.read_text() for path in (folder / "remote").glob("*/*.json")]
            assert not any("s3cr3t" in text for text in (*pages, *files, server.log()))


@pytest.mark.parametrize(
    "text",
    [
        "remote_store: http://:s3cr3t@host",
        "remote_store: redis://:s3cr3t/word@host",
        "remote_store: redis://host?password=s3cr3t",
        "remote_store: [redis://:s3cr3t@host",
        "remote_store: {url: 'redis://:s3cr3t@host'}",
    ],
)
def test_a_mistaken_address_is_not_repeated(text):
    for read in (lambda: parse_config(text.encode(), "file"), lambda: parse_overrides([text.replace(": ", "=", 1)])):
        with pytest.raises(SettingsError) as error:
            ModelSettings.of(read())
        assert "s3cr3t" not in str(error.value)


def test_the_tier_needs_a_store(folder, publisher, serve):
    assert "needs the setting remote_store" in serve(folder, "table_tiers=remote").status().reason


@pytest.mark.full
def test_the_folder_may_be_on_s3(valkey, s3_url, export, serve):
    with Publisher(f"{s3_url}/m") as publisher:
        publisher.publish(export(echo()))
        sync(f"{s3_url}/m", valkey)
        served = serve(f"{s3_url}/m", *remote(valkey, "retained_versions=1"))
        served.reach(publisher.update(rows({1: 5}), weights={"gain": np.full(4, 2, np.float32)}))
    until(lambda: sync(f"{s3_url}/m", valkey) == 2 == served.status().remote[0].base)
    for one in (served, serve(f"{s3_url}/m", *remote(valkey))):
        assert (one.values(1, 2), one.look_up(0)["dense"][0, 0]) == ([5, 8], 2)


@pytest.mark.full
def test_a_benchmark_reports_its_settings_without_the_password(program, tmp_path, folder, publisher):
    with ValkeyServer(program, tmp_path / "valkey", password="s3cr3t") as store:
        plain = f"redis://127.0.0.1:{store.port}"
        sync(folder, url := plain.replace("//", "//:s3cr3t@"))
        flags = "--json", "--duration=1", "--device=cpu", *(f"--set={text}" for text in remote(url))
        bench = [sys.executable, "-m", "freshrank", "bench", str(folder), *flags]
        done = subprocess.run(bench, capture_output=True, text=True, timeout=120)
    assert f"remote_store={plain}" in json.loads(done.stdout)["settings"]["overrides"], done.stderr
    assert "s3cr3t" not in done.stdout + done.stderr
