"""The Dockerfile's own installation, started as the chart and the KServe runtime would start it."""

import re
import signal
import ssl

import httpx
import numpy as np
import pytest
import trustme
import yaml

from freshrank import Publisher
from freshrank_client import Client, Tls
from tests.deploy.chart import FROM_VOLUME, MUTUAL_TLS, NAMESPACE, pod_of
from tests.deploy.pod import Pod
from tests.deploy.tools import DEPLOY
from tests.support import models
from tests.support.calls import until
from tests.support.s3 import free_ports, s3_server, s3_url  # noqa: F401

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

SERVER_NAME = f"freshrank.{NAMESPACE}.svc"
REQUEST = models.ranking_request()


def on_loopback(values):
    ports = dict(zip(("http", "grpc", "admin"), free_ports(3), strict=True))
    return values | {"ports": ports, "settings": values.get("settings", {}) | {"host": "127.0.0.1"}}


def publish(folder, tmp_path):
    publisher = Publisher(folder)
    publisher.publish(models.save(models.ranker(), tmp_path / "ctr.onnx"))
    return publisher


def assert_serves(address, **options):
    with Client(address, **options) as client:
        scores = client.predict("ctr", REQUEST)["score"]
    np.testing.assert_allclose(scores, models.reference(models.ranker(), REQUEST)["score"], atol=1e-5)


def files_of(image):
    return {path: path.lstat().st_mtime_ns for path in image.prefix.rglob("*")}


def key_pair(certificate):
    return {
        "tls.crt": certificate.cert_chain_pems[0].bytes().decode(),
        "tls.key": certificate.private_key_pem.bytes().decode(),
    }


def test_the_cpu_image_has_nothing_that_only_a_gpu_needs(image):
    (packages,) = image.prefix.glob("lib/python*/site-packages")
    assert (packages / "onnxruntime/capi").is_dir()
    assert not [path for name in ("cupy*", "nvidia*", "onnxruntime/capi/*_cuda.so") for path in packages.glob(name)]


def test_a_pod_turns_ready_with_its_model_compiles_nothing_and_drains(helm, image, tmp_path):
    (claim := tmp_path / "claim/live").mkdir(parents=True)
    values = {
        "models": FROM_VOLUME["models"] | {"path": "live"},
        "modelSettings": {
            "shared_inputs": ["user_*", "history"],
            "table_tiers": {"item": "disk"},
            "retained_versions": 1,
        },
        "state": {"enabled": True},
        "drainDelaySeconds": 3600,
        "extraEnv": [{"name": "NUMBA_DEBUG_CACHE", "value": "1"}],
    }
    pod = Pod(pod_of(helm.render(on_loopback(values))), image, tmp_path / "pod", claims={"models": claim.parent})
    before = files_of(image)
    with pod.started() as process:
        assert pod.probe("liveness")
        assert not pod.probe("readiness")
        assert pod.execute(*image.healthcheck).returncode == 1
        publisher = publish(claim / "ctr", tmp_path)
        until(lambda: pod.probe("readiness"), timeout_s=180)
        assert pod.execute(*image.healthcheck).returncode == 0
        publisher.update(rows={"user": ([0], models.weights_of(models.ranker())["user"][:1])})
        versions = f"http://127.0.0.1:{pod.port('http')}/v2/models/ctr"
        until(lambda: httpx.get(versions, trust_env=False).json()["versions"] == ["2"])

        process.send_signal(signal.SIGTERM)
        until(lambda: not pod.probe("readiness"))
        assert pod.probe("liveness")
        assert_serves(f"127.0.0.1:{pod.port('grpc')}")
        process.send_signal(signal.SIGINT)  # cuts the drain short
        assert process.wait(60) == 0
    assert "[cache] data loaded" in pod.log.read_text()
    assert "[cache] data saved" not in pod.log.read_text()
    assert list((tmp_path / "pod/tmp/cache/plans").iterdir())
    assert files_of(image) == before


@pytest.mark.parametrize("mutual", [False, True], ids=["tls", "mutual"])
def test_a_pod_with_tls_and_tokens_serves_from_s3(helm, image, tmp_path, s3_server, s3_url, mutual):  # noqa: F811
    publish(f"{s3_url}/ctr", tmp_path)
    authority = trustme.CA()
    ca = authority.cert_pem.bytes()
    secrets = {
        "tls": key_pair(authority.issue_cert(SERVER_NAME)) | {"ca.crt": ca.decode()},
        "authority": {"ca.crt": ca.decode()},
        "probe": key_pair(authority.issue_cert("probe.test")),
        "token": {"token": "for-callers\n"},
        "admin-token": {"token": "for-admins"},
        "s3": {"AWS_ACCESS_KEY_ID": s3_server.key, "AWS_SECRET_ACCESS_KEY": s3_server.secret},
    }
    s3 = {"url": s3_url, "endpoint": s3_server.endpoint, "region": "us-east-1", "credentialsSecret": "s3"}
    values = {
        "models": {"s3": s3},
        "settings": {"gateways": int(mutual)},
        "auth": {"tokenSecret": "token", "adminTokenSecret": "admin-token"},
        "tls": MUTUAL_TLS if mutual else {"secret": "tls"},
        "serviceMonitor": {"enabled": True},
        "drainDelaySeconds": 0,
    }
    objects = helm.render(on_loopback(values))
    pod = Pod(pod_of(objects), image, tmp_path / "pod", secrets)
    with pod.started() as process:
        until(lambda: pod.probe("readiness"), timeout_s=180)
        assert pod.probe("liveness")
        assert pod.execute(*image.healthcheck).returncode == int(mutual)  # it shows no certificate
        caller = [text.encode() for text in key_pair(authority.issue_cert("caller.test")).values() if mutual]
        tls = Tls(ca, *caller, server_name=SERVER_NAME)
        assert_serves(f"127.0.0.1:{pod.port('grpc')}", tls=tls, token="for-callers")

        (endpoint,) = objects["ServiceMonitor", "freshrank"]["spec"]["endpoints"]
        scrape = endpoint["tlsConfig"]
        context = ssl.create_default_context(
            cadata=secrets[scrape["ca"]["secret"]["name"]][scrape["ca"]["secret"]["key"]]
        )
        if mutual:
            parts = [secrets[part["name"]][part["key"]] for part in (scrape["cert"]["secret"], scrape["keySecret"])]
            (tmp_path / "scraper.pem").write_text("".join(parts))
            context.load_cert_chain(tmp_path / "scraper.pem")
        with httpx.Client(verify=context, trust_env=False) as client:
            name = {"sni_hostname": scrape["serverName"]}
            url = f"{endpoint['scheme']}://127.0.0.1:{pod.port(endpoint['port'])}{endpoint['path']}"
            assert 'freshrank_model_version{model="ctr"} 1' in client.get(url, extensions=name).text
            assert client.post(url, extensions=name).status_code == 401
            metadata = f"https://127.0.0.1:{pod.port('http')}/v2/models/ctr"
            assert client.get(metadata, extensions=name).status_code == 401
        process.terminate()
        assert process.wait(60) == 0


def test_the_kserve_runtime_serves_beside_service_links_and_on_another_cpu(image, tmp_path):
    publish(tmp_path / "claim/ctr", tmp_path)
    text = (DEPLOY / "kserve/serving-runtime.yaml").read_text()
    ports = dict(zip(("8080", "9000", "8002"), free_ports(3), strict=True))
    spec = yaml.safe_load(re.sub("|".join(ports), lambda found: str(ports[found[0]]), text))["spec"]
    spec["volumes"].append({"name": "models", "persistentVolumeClaim": {"claimName": "models"}})  # as KServe does
    spec["containers"][0]["volumeMounts"].append({"name": "models", "mountPath": "/mnt/models"})
    variables = {
        "FRESHRANK_HOST": "127.0.0.1",
        "FRESHRANK_PORT": "tcp://127.0.0.1:1",
        "FRESHRANK_ADMIN_PORT": "tcp://127.0.0.1:1",
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_DEBUG_CACHE": "1",
    }
    spec["containers"][0]["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    pod = Pod(spec, image, tmp_path / "pod", claims={"models": tmp_path / "claim"})
    with pod.started() as process:
        until(lambda: pod.probe("readiness"), timeout_s=180)
        assert_serves(f"127.0.0.1:{ports['9000']}")
        process.terminate()
        assert process.wait(60) == 0
    assert "[cache] data saved" in pod.log.read_text()
