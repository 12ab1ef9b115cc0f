import json
import tomllib
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from freshrank.api.front_end import GRACE_S
from freshrank.cli import app
from freshrank.config.model import ModelSettings, parse_overrides
from freshrank.config.server import ServerSettings
from tests.deploy.chart import EVERYTHING, FROM_VOLUME, WRITERS, environment_of, pod_of
from tests.deploy.tools import CHART, DEPLOY, ROOT


@pytest.fixture(scope="module")
def plain(helm):
    return helm.render(FROM_VOLUME)


@pytest.fixture(scope="module")
def everything(helm):
    return helm.render(EVERYTHING)


@pytest.mark.parametrize("values", [FROM_VOLUME, EVERYTHING | WRITERS], ids=["plain", "everything"])
def test_the_chart_passes_strict_lint(helm, values):
    done = helm.attempt("lint", "--strict", values=values)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"models": {}}, "set exactly one of models.s3.url and models.volume"),
        ({"models": FROM_VOLUME["models"] | {"s3": {"url": "s3://a"}}}, "exactly one"),
        ({"models": {"s3": {"url": "bucket/prefix"}}}, "url"),
        ({"models": FROM_VOLUME["models"] | {"path": "../secrets"}}, "path"),
        ({"sync": {"ctr": {}}}, "need remote.url"),
        ({"remote": {"url": "redis://:secret@valkey"}}, "use remote.passwordSecret"),
        ({"ingest": {"ctr": {"brokers": "kafka:9092"}}}, "topic"),
        ({"replicaCount": 3}, "replicaCount"),
        ({"settings": {"gatewais": 2}}, "gatewais"),
        ({"settings": {"gateways": 1000}}, "gateways"),
        ({"ports": {"admin": 8000}}, "must differ"),
        ({"tls": {"secret": "tls", "clientCaSecret": "authority"}}, "probes need a certificate"),
        ({"tls": {"clientCaSecret": "authority", "probeSecret": "probe"}}, "needs tls.secret"),
        ({"terminationGracePeriodSeconds": 30}, "at least 45"),
        ({"autoscaling": {"enabled": True, "minReplicas": 11}}, "above maxReplicas"),
        ({"autoscaling": {"enabled": True, "cpuUtilizationPercent": 0}}, "needs a target"),
        ({"alerts": {"enabled": True}}, "needs serviceMonitor.enabled"),
        ({"alerts": {"overrides": {"FreshrankDown": {"threshold": 2}}}}, "threshold"),
    ],
)
def test_bad_values_are_refused_by_name(helm, values, words):
    done = helm.attempt("template", "freshrank", values=FROM_VOLUME | values)
    assert done.returncode != 0
    assert words in done.stderr


def test_the_server_reads_every_rendered_setting(everything, monkeypatch):
    (container,) = pod_of(everything)["containers"]
    variables = {name: value for name, value in environment_of(container).items() if name.startswith("FRESHRANK_")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = ServerSettings()
    assert {name.removeprefix("FRESHRANK_").lower() for name in variables} <= settings.model_fields_set
    assert (settings.gateways, settings.max_request_bytes, settings.device) == (0, 134217728, "cuda")
    assert settings.strict_readiness
    model = ModelSettings.of(parse_overrides([text.removeprefix("--set=") for text in container["args"][2:]]))
    assert (model.shared_inputs, model.memory_budget_bytes) == (("user_*",), 8_000_000_000)


def test_the_schema_has_the_servers_own_limits():
    ours = json.loads((CHART / "values.schema.json").read_text())["properties"]["settings"]["properties"]
    theirs = ServerSettings.model_json_schema()["properties"]
    for name, limits in ours.items():
        assert limits.items() <= theirs[name].get("anyOf", [theirs[name]])[0].items(), name


def test_only_a_headless_service_has_the_admin_port(everything):
    services = {name: one["spec"] for (kind, name), one in everything.items() if kind == "Service"}
    assert {
        name: (spec.get("clusterIP"), [port["name"] for port in spec["ports"]]) for name, spec in services.items()
    } == {
        "freshrank": (None, ["http", "grpc"]),
        "freshrank-headless": ("None", ["http", "grpc"]),
        "freshrank-admin": ("None", ["admin"]),
    }


def test_every_selector_finds_its_object(everything):
    labels = everything["Deployment", "freshrank"]["spec"]["template"]["metadata"]["labels"].items()
    services = [one for (kind, _), one in everything.items() if kind == "Service"]
    assert all(service["spec"]["selector"].items() <= labels for service in services)
    assert everything["PodDisruptionBudget", "freshrank"]["spec"]["selector"]["matchLabels"].items() <= labels
    wanted = everything["ServiceMonitor", "freshrank"]["spec"]["selector"]["matchLabels"].items()
    scraped = [one["metadata"]["name"] for one in services if wanted <= one["metadata"]["labels"].items()]
    assert scraped == ["freshrank-admin"]


def test_each_writer_is_one_pod_that_no_service_selects(helm):
    objects = helm.render(EVERYTHING | WRITERS)
    writers = [one["spec"] for (kind, name), one in objects.items() if kind == "Deployment" and name != "freshrank"]
    assert [(one["replicas"], one["strategy"]) for one in writers] == [(1, {"type": "Recreate"})] * 3
    selectors = [one["selector"]["matchLabels"] for one in writers] + [
        objects["Service", "freshrank"]["spec"]["selector"]
    ]
    for one in writers:
        labels = one["template"]["metadata"]["labels"].items()
        assert [each for each in selectors if each.items() <= labels] == [one["selector"]["matchLabels"]]


def test_writers_may_write_and_share_the_store_and_its_password_with_the_servers(helm):
    objects, url = helm.render(FROM_VOLUME | WRITERS), WRITERS["remote"]["url"]
    names = ("freshrank", "freshrank-sync-ctr", "freshrank-ingest-ctr")
    server, sync, ingest = (pod_of(objects, name)["containers"][0] for name in names)
    assert f"--set=remote_store={url}" in server["args"]
    assert sync["args"] == ["sync", "/models/ctr", f"--to={url}", "--follow", "--lag-versions=0"]
    for container in (server, sync):
        password = environment_of(container)["FRESHRANK_REMOTE_PASSWORD"]
        assert password == {"secretKeyRef": {"name": "valkey", "key": "password"}}
    assert all({"name": "models", "mountPath": "/models"} in one["volumeMounts"] for one in (sync, ingest))
    given = get_command(app).commands["ingest"].make_context("ingest", ingest["args"][1:]).params
    assert (given["model_folder"], given["brokers"], given["as_json"]) == ("/models/ctr", "a:9092,b:9092", True)
    assert Path(given["properties"]).parent in [Path(mount["mountPath"]) for mount in ingest["volumeMounts"]]


def test_a_network_policy_with_no_peers_closes_the_admin_port(helm):
    policy = helm.render(FROM_VOLUME | {"networkPolicy": {"enabled": True}})["NetworkPolicy", "freshrank"]
    assert policy["spec"]["ingress"] == [{"ports": [{"port": "http"}, {"port": "grpc"}]}]


def test_service_links_cannot_become_settings(plain):
    assert pod_of(plain)["enableServiceLinks"] is False


def test_the_grace_period_outlasts_the_drain_and_the_requests_in_flight(helm):
    pod = pod_of(helm.render(FROM_VOLUME | {"drainDelaySeconds": 90.5}))
    assert environment_of(pod["containers"][0])["FRESHRANK_DRAIN_DELAY_S"] == "90.5"
    assert pod["terminationGracePeriodSeconds"] > 90.5 + GRACE_S


def test_a_gpu_brings_its_image_and_its_limit(plain, everything):
    cpu, gpu = (pod_of(objects)["containers"][0] for objects in (plain, everything))
    assert gpu["image"] == f"{cpu['image']}-gpu"
    assert gpu["resources"]["limits"] == cpu["resources"]["limits"] | {"nvidia.com/gpu": 1}


def test_an_upgrade_leaves_the_replica_count_to_the_autoscaler(plain, everything):
    assert plain["Deployment", "freshrank"]["spec"]["replicas"] == 2
    assert "replicas" not in everything["Deployment", "freshrank"]["spec"]


def test_the_autoscaler_asks_for_the_metric_that_the_adapter_provides(everything):
    (rule,) = yaml.safe_load((DEPLOY / "helm/prometheus-adapter.yaml").read_text())["rules"]["custom"]
    pods = everything["HorizontalPodAutoscaler", "freshrank"]["spec"]["metrics"][1]["pods"]
    assert (pods["metric"]["name"], pods["target"]["averageValue"]) == (rule["name"]["as"], "700m")


def test_alerts_select_the_job_that_the_monitor_sets_and_take_overrides(helm):
    overrides = {"FreshrankSlowRequests": {"threshold": 0.025, "for": "1m"}, "FreshrankModelStale": {"enabled": False}}
    objects = helm.render(EVERYTHING | {"alerts": {"enabled": True, "overrides": overrides}})
    job = objects["ServiceMonitor", "freshrank"]["spec"]["endpoints"][0]["relabelings"][0]["replacement"]
    rules = {rule["alert"]: rule for rule in objects["PrometheusRule", "freshrank"]["spec"]["groups"][0]["rules"]}
    assert all(rule["expr"].count(f'{{job="{job}"') == rule["expr"].count("{") > 0 for rule in rules.values())
    assert "FreshrankModelStale" not in rules
    slow = rules["FreshrankSlowRequests"]
    assert (slow["expr"][:24], slow["expr"][-9:], slow["for"]) == ("histogram_quantile(0.99,", ") > 0.025", "1m")


def test_the_dashboard_arrives_unchanged(everything):
    text = everything["ConfigMap", "freshrank-dashboard"]["data"]["freshrank.json"]
    assert json.loads(text) == json.loads((CHART / "files/dashboard.json").read_text())


def test_the_longest_release_name_gives_valid_service_names(helm):
    names = [name for kind, name in helm.render(FROM_VOLUME, "a.b" + "c" * 50) if kind == "Service"]
    assert len(names) == 3
    assert all(len(name) <= 63 and "." not in name for name in names)


def test_every_image_tag_is_the_projects_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    for name in (
        "compose/compose.yaml",
        "compose/compose.gpu.yaml",
        "compose/writer.yaml",
        "kserve/serving-runtime.yaml",
    ):
        assert f"image: freshrank:{version}" in (DEPLOY / name).read_text()
