"""Helm, kept away from the user's own cluster and settings, and the values that several tests share."""

import yaml

from tests.deploy.tools import CHART, attempt, tool

NAMESPACE = "ranking"
FROM_VOLUME = {"models": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}}}
MUTUAL_TLS = {"secret": "tls", "clientCaSecret": "authority", "probeSecret": "probe"}
WRITERS = {
    "remote": {"url": "rediss://valkey:6379", "passwordSecret": "valkey"},
    "sync": {"ctr": {"lagVersions": 0}, "CTR_next": {}},
    "ingest": {
        "ctr": {"brokers": "a:9092,b:9092", "topic": "ctr", "propertiesSecret": "kafka", "extraArgs": ["--json"]}
    },
}
EVERYTHING = {
    "models": {"s3": {"url": "s3://models/live", "region": "eu-west-1", "credentialsSecret": "s3"}},
    "modelSettings": {"shared_inputs": ["user_*"], "memory_budget_bytes": 8_000_000_000},
    "settings": {"gateways": 0, "max_request_bytes": 134217728, "poll_interval_s": 0.5},
    "image": {"pullSecrets": ["pull"]},
    "gpu": {"count": 1},
    "state": {"enabled": True, "storageClassName": "local-ssd"},
    "auth": {"tokenSecret": "token", "adminTokenSecret": "admin-token"},
    "tls": MUTUAL_TLS,
    "service": {"type": "LoadBalancer", "annotations": {"team": "ranking"}},
    "networkPolicy": {"enabled": True, "adminFrom": [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]},
    "autoscaling": {"enabled": True, "sessionUtilizationPercent": 70},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "alerts": {"enabled": True},
    "dashboard": {"enabled": True},
    "podLabels": {"team": "ranking"},
    "podAnnotations": {"team": "ranking"},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "extraEnv": [{"name": "TZ", "value": "UTC"}],
    "extraVolumes": [{"name": "more", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
}


class Helm:
    def __init__(self, home):
        self._program = tool("helm")
        self.environment = {"HOME": str(home), "KUBECONFIG": str(home / "kubeconfig")}

    def attempt(self, *command, values):
        command = [self._program, *command, CHART, f"--namespace={NAMESPACE}", "--values=-"]
        return attempt(*command, input=yaml.safe_dump(values), env=self.environment)

    def render(self, values, release="freshrank"):
        """The objects, by kind and name."""
        done = self.attempt("template", release, values=values)
        assert done.returncode == 0, done.stderr
        return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(done.stdout) if one}


def pod_of(objects, name="freshrank"):
    return objects["Deployment", name]["spec"]["template"]["spec"]


def environment_of(container):
    return {variable["name"]: variable.get("valueFrom") or variable["value"] for variable in container.get("env", ())}
