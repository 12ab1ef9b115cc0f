import json
import re
from collections import defaultdict

import httpx
import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from freshrank import FeaturePublisher, Publisher
from freshrank.runtime.launch import launch
from freshrank_client import Client
from tests.deploy.tools import CHART, DEPLOY, background, tool
from tests.support import models
from tests.support.calls import until
from tests.support.s3 import free_ports

ALERTS = CHART / "files/alerts.yaml"
ADDED_BY_PROMETHEUS = {"job", "instance", "namespace", "pod"}


def queries():
    dashboard = json.loads((CHART / "files/dashboard.json").read_text())
    (adapter,) = yaml.safe_load((DEPLOY / "helm/prometheus-adapter.yaml").read_text())["rules"]["custom"]
    found = {rule["alert"]: rule["expr"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
    for panel in dashboard["panels"]:
        found |= {f"{panel['title']} {target['refId']}": target["expr"] for target in panel.get("targets", ())}
    for variable in dashboard["templating"]["list"]:
        if parts := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            found[f"variable {variable['name']}"] = f"count by ({parts[2]}) ({parts[1]})"
    found["adapter"] = (
        adapter["metricsQuery"].replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", 'job="$job"')
    )
    return found


def get(url, **parameters):
    return httpx.get(url, params=parameters, trust_env=False, timeout=30)


def send_requests(server):
    with Client(server.grpc) as client:
        client.predict("ctr", models.ranking_request())
        client.predict("ctr", models.ranking_request() | {"user_id": np.array([999])})
        client.predict("home", models.ranking_request())
        client.predict("ctr", {name: array for name, array in models.ranking_request().items() if name != "price"})
    refused = httpx.post(f"http://{server.http}/v2/models/ctr/infer", json={"inputs": []}, trust_env=False)
    assert refused.status_code == 400


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has applied a delta, answered requests and met an unknown id, and one of its models cannot load.

    It has a route with a shadow and a missing arm, one whose file is wrong, a feature set with a damaged version,
    and a prediction log.
    """
    folder = tmp_path_factory.mktemp("monitored")
    publisher = Publisher(folder / "models/ctr")
    publisher.publish(models.save(models.ranker(), folder / "ctr.onnx"))
    (folder / "models/broken/1").mkdir(parents=True)
    (folder / "models/broken/1/model.onnx").write_text("not a model")
    FeaturePublisher(folder / "models/ctr", key="item_id").update(np.arange(80), {"price": np.ones((80, 1), "f")})
    (folder / "models/ctr/features/item_id/2.safetensors").write_text("damaged")
    Publisher(folder / "models/trial").publish(folder / "ctr.onnx")
    routes = {"home": "split: {ctr: 9, absent: 1}\nshadow: {trial: 100}", "typo": "split: {ctr: -1}"}
    for name, text in routes.items():
        (folder / "models" / name).mkdir()
        (folder / "models" / name / "config.yaml").write_text(text)
    overrides = ["unknown_ids=zeros", "shared_inputs=user_id,history", f"prediction_log={folder / 'log'}"]
    with launch(folder / "models", "--gateways=0", "--device=cpu", overrides=overrides) as running:
        version = publisher.update(rows={"user": ([0], np.zeros((1, 8), np.float32))})
        until(lambda: version in [model.version for model in running.status()])
        send_requests(running)
        until(lambda: "freshrank_route_shadow_top_ten_overlap_count" in get(f"http://{running.admin}/metrics").text)
        yield running


@pytest.fixture(scope="module")
def exposed(server):
    """For each metric, the values of each label."""
    found = defaultdict(lambda: defaultdict(set), up={})
    for family in text_string_to_metric_families(get(f"http://{server.admin}/metrics").text):
        for sample in family.samples:
            labels = found[sample.name]
            for name, value in sample.labels.items():
                labels[name].add(value)
    return dict(found)


@pytest.mark.parametrize("query", queries().values(), ids=queries())
def test_a_query_names_only_metrics_and_labels_that_the_server_exposes(exposed, query):
    selectors = re.findall(r"\b(freshrank_\w+|\w+(?=\{))(?:\{(.*?)\})?", query)
    assert selectors
    grouped = set(re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query))))
    for metric, matchers in selectors:
        assert metric in exposed
        assert grouped - ADDED_BY_PROMETHEUS <= exposed[metric].keys()
        for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
            if label not in ADDED_BY_PROMETHEUS:
                assert label in exposed[metric]
                assert values.startswith("$") or set(values.split("|")) <= exposed[metric][label]


@pytest.mark.full
def test_prometheus_fills_every_panel_and_raises_the_alerts_that_apply(server, tmp_path):
    config = yaml.safe_load((DEPLOY / "compose/prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [server.admin]}]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "alerts.yaml").symlink_to(ALERTS)
    address, log = f"127.0.0.1:{free_ports(1)[0]}", tmp_path / "log"

    def api(path, **parameters):
        reply = get(f"http://{address}/api/v1/{path}", **parameters)
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def empty_panels():
        send_requests(server)
        for name, query in queries().items():
            query = re.sub(r"\$(model|route)", ".*", query).replace("$job", "freshrank")
            query = query.replace("$__rate_interval", "1m")
            if not name.startswith("Freshrank") and not api("query", query=query)["result"]:
                yield name

    def raised():
        return {(alert["labels"]["alertname"], alert["labels"].get("model")) for alert in api("alerts")["alerts"]}

    command = [tool("prometheus"), "--config.file=prometheus.yaml", f"--web.listen-address={address}"]
    with background(command, log, lambda: "ready to receive web requests" in log.read_text()):
        until(lambda: not list(empty_panels()))
        wanted = {("FreshrankModelFailed", "broken"), ("FreshrankVersionRefused", "broken")}
        wanted |= {("FreshrankRouteEditRefused", None), ("FreshrankRouteModelNotReady", "absent")}
        wanted |= {("FreshrankFeaturesRefused", "ctr")}
        until(lambda: raised() - {("FreshrankSlowRequests", "ctr")} == wanted)  # that one depends on the machine
        rules = api("rules")["groups"][0]["rules"]
        assert {rule["health"] for rule in rules} == {"ok"}
        assert "error expanding template" not in json.dumps(rules).lower()
