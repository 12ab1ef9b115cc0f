"""The benchmark endpoint, and the status page's files, on real servers."""

import json
import re
import ssl
import time

import httpx
import psutil
import pytest
import trustme

from freshrank import Publisher
from freshrank.loadgen.endpoint import FieldError, parse_request, without_flags
from freshrank.runtime.launch import launch
from tests.support import models

QUICK = {"scenario": "offline", "duration_s": 0.2, "warmup_s": 0, "samples": 32, "candidates": 4, "concurrency": 4}
LONG = {"qps": 20, "duration_s": 600, "warmup_s": 0, "samples": 32, "latency_ms": 30_000}


def admin_of(server, scheme="http", **options):
    return httpx.Client(base_url=f"{scheme}://{server.admin}", timeout=120, trust_env=False, **options)


def start(admin, **fields):
    reply = admin.post("/benchmarks", json=fields)
    assert reply.status_code == 202, reply.text
    return f"/benchmarks/{reply.json()['id']}"


def until(admin, path, reached=lambda benchmark: False):
    while (benchmark := admin.get(path).json())["state"] == "running" and not reached(benchmark):
        time.sleep(0.05)
    return benchmark


def answered(admin, traffic):
    lines = [line for line in admin.get("/metrics").text.splitlines() if line.startswith("freshrank_requests_total")]
    return sum(float(line.split()[-1]) for line in lines if f'"{traffic}"' in line and '"ok"' in line)


def still_running(processes):
    return [one for one in psutil.wait_procs(processes, 20)[1] if one.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    with Publisher(root / "ctr") as publisher:
        publisher.publish(models.save(models.ranker(), tmp_path_factory.mktemp("export") / "ctr.onnx"))
    (root / "broken" / "1").mkdir(parents=True)
    (root / "broken" / "1" / "model.onnx").write_bytes(b"not a model")
    return root


@pytest.fixture(scope="module")
def server(repository):
    flags, shared = ["--gateways=0", "--device=cpu", "--drain-delay-s=0"], ["shared_inputs=user_id,history"]
    with launch(repository, *flags, overrides=shared, env={"FRESHRANK_TOKEN": "predict-41c7"}) as server:
        yield server


@pytest.fixture
def admin(server):
    with admin_of(server) as client:
        yield client


def test_a_benchmark_runs_with_the_servers_settings_and_is_labelled(admin):
    before = answered(admin, "benchmark")
    benchmark = until(admin, path := start(admin, model="ctr", **QUICK))
    assert benchmark["state"] == "done", benchmark["error"]
    result = benchmark["result"]
    assert result["valid"], result["reasons"]
    assert result["settings"]["parameters"] == {"traffic": "benchmark", "priority": 255}
    assert result["settings"]["overrides"] == ["shared_inputs=user_id,history"]
    assert result["samples"]["mean_candidates"] == 4
    assert result["stages_ms"]["compute"] > 0
    assert result["per_unit"]["unit"] == "core"
    assert benchmark["series"]
    listed = admin.get("/benchmarks").json()[0]
    assert (listed["versions"], listed["result"]["latency_ms"]) == ([1, 1], result["latency_ms"])
    assert answered(admin, "benchmark") - before >= result["requests"]["answered"] > 0
    assert answered(admin, "live") == 0
    assert "predict-41c7" not in admin.get(path).text
    assert admin.delete(path).json()["state"] == "done"


def test_one_runs_at_a_time_until_it_is_cancelled(server, admin):
    earlier = set(psutil.Process(server.pid).children(recursive=True))
    path = start(admin, model="ctr", protocol="http", **LONG)
    assert admin.post("/benchmarks", json={"model": "ctr"}).status_code == 409
    running = until(admin, path, lambda benchmark: benchmark["progress"]["answered"])
    assert (running["state"], running["progress"]["planned_s"]) == ("running", 600)
    children = set(psutil.Process(server.pid).children(recursive=True)) - earlier
    assert len(children) >= 2
    assert admin.delete(path).json()["state"] == "cancelled"
    assert not still_running(children)
    assert admin.delete(start(admin, model="ctr")).json()["state"] == "cancelled"
    assert [one["state"] for one in admin.get("/benchmarks").json()[:2]] == ["cancelled"] * 2


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("{}", 400, "say which model"),
        ('{"model": "ctrr"}', 404, 'did you mean "ctr"'),
        ('{"model": "../ctr"}', 404, "there is no model"),
        ('{"model": "broken"}', 503, "is not ready"),
        ('{"model": "ctr", "target": "ctr.onnx"}', 400, 'no field "target"'),
        ('{"model": "ctr", "requests": "a.csv"}', 400, 'no field "requests"'),
        ('{"model": "ctr", "duration_s": 601}', 400, "from 0.1 to 600"),
        ('{"model": "ctr", "qps": 0}', 400, "qps is 0"),
        ('{"model": "ctr", "qps": true}', 400, "qps"),
        ('{"model": "ctr", "candidates": 9000}', 400, "from 1 to 8,192"),
        ('{"model": "ctr", "scenario": "sever"}', 400, 'did you mean "server"'),
        ('{"model": "ctr", "protocol": "in-process"}', 400, "use grpc"),
        ("[1]", 400, "JSON object"),
        (" " * 20_000, 400, "over the limit"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_starts_nothing(admin, body, status, message):
    before = admin.get("/benchmarks").json()
    reply = admin.post("/benchmarks", content=body)
    assert (reply.status_code, admin.get("/benchmarks").json()) == (status, before)
    assert message in reply.json()["error"]


def test_fields_are_read_as_people_write_them():
    request = parse_request(
        '{"scenario": "SingleStream", "duration_s": "2", "qps": "", "samples": null}'.encode("utf-16")
    )
    assert (request.scenario, request.duration_s, request.qps, request.samples) == ("single-stream", 2, None, None)


@pytest.mark.parametrize(
    ("field", "least", "most"),
    [
        ("qps", 0.1, 200_000),
        ("latency_ms", 0.001, 60_000),
        ("duration_s", 0.1, 600),
        ("warmup_s", 0, 60),
        ("concurrency", 1, 1024),
        ("samples", 1, 65_536),
        ("candidates", 1, 8192),
        ("seed", 0, 2**32 - 1),
    ],
)
def test_a_refusal_gives_the_limits_that_hold(field, least, most):
    for value in (least, most):
        assert getattr(parse_request(json.dumps({field: value}).encode()), field) == value
    for value in (least - 1, most + 1, "nan", "ten", True, [1]):
        with pytest.raises(FieldError, match=f"^{field} is .*from {least:,} to {most:,}") as refusal:
            parse_request(json.dumps({field: value}).encode())
        assert refusal.value.field == field


@pytest.mark.parametrize(
    ("text", "value"),
    [(".5", 0.5), ("5.", 5), (" +5 ", 5), ("0,500", 0.5), ("1,500", 1500), ("1e3", 1000), (" ", None)],
)
def test_a_number_is_read_as_people_type_it(text, value):
    assert parse_request(json.dumps({"qps": text}).encode()).qps == value


def test_no_message_names_a_flag_of_the_command_line():
    assert without_flags("too few; raise --duration") == "too few; raise duration_s"
    assert without_flags("lower --samples or --candidates") == "lower samples or candidates"
    assert without_flags("slow; give it more --processes") == "slow; `freshrank bench` has a setting for that"
    assert without_flags("ids are narrow; set --id-range") == "ids are narrow; `freshrank bench` has a setting for that"
    assert without_flags("refused; change --length, or give --requests").startswith("refused; give the model a warm-up")
    assert without_flags("the server's --max-string-bytes is 4") == "the server's --max-string-bytes is 4"


def test_an_unknown_benchmark_is_not_found(admin):
    assert admin.get("/benchmarks/none").status_code == admin.delete("/benchmarks/none").status_code == 404


def test_the_page_needs_nothing_from_outside(admin):
    page = admin.get("/")
    assert page.headers["content-type"].startswith("text/html")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    links = re.findall(r'(?:src|href)="([^"]*)"', page.text)
    assert "page/main.js" in links
    assert all(re.fullmatch(r"\w[\w/.]*", link) and admin.get(f"/{link}").status_code == 200 for link in links)
    assert admin.get("/page/__init__.py").status_code == 404
    assert [one["version"] for one in admin.get("/models/ctr").json()["history"]] == [1]


@pytest.mark.parametrize("gateways", [0, 1])
@pytest.mark.full
def test_it_works_under_mutual_tls_and_tokens_and_ends_with_the_server(repository, tmp_path, gateways):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    authority.issue_cert("caller.example").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "own.pem")
    flags = [f"--tls-cert={own}", f"--tls-key={own}", f"--tls-client-ca={tmp_path}/ca.pem", f"--gateways={gateways}"]
    env = {"FRESHRANK_TOKEN": "predict-41c7", "FRESHRANK_ADMIN_TOKEN": "admin-9d02", "TMPDIR": str(tmp_path)}
    with launch(repository / "ctr", *flags, env=env) as server, admin_of(server, "https", verify=context) as admin:
        assert admin.post("/benchmarks", json=QUICK).status_code == 401
        admin.headers["authorization"] = "Bearer admin-9d02"
        benchmark = until(admin, start(admin, **QUICK))
        assert benchmark["state"] == "done", benchmark["error"]
        assert benchmark["result"]["valid"]
        assert "the cost of TLS is not in these figures" in benchmark["result"]["notes"][-1]
        private = benchmark["result"]["settings"]["target"].rpartition(":")[2]
        assert int(private) not in {one.laddr.port for one in psutil.Process(server.pid).net_connections()}

        assert until(admin, start(admin, **LONG), lambda one: one["progress"]["answered"])["state"] == "running"
        children = psutil.Process(server.pid).children(recursive=True)
        assert list(tmp_path.glob("freshrank-scratch-*/**/payloads"))
        server.process.kill()
        assert not still_running(children)
        assert not list(tmp_path.glob("freshrank-scratch-*/**/payloads"))


@pytest.mark.full
def test_a_server_that_is_asked_to_stop_cancels_its_benchmark(tmp_path):
    export = models.save(models.ranker(), tmp_path / "ctr.onnx")
    with launch(export, "--gateways=0", "--drain-delay-s=0") as server, admin_of(server) as admin:
        assert until(admin, start(admin, **LONG), lambda one: one["progress"]["answered"])["state"] == "running"
        children = psutil.Process(server.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert not still_running(children)
        assert "has ended: cancelled" in server.log()
