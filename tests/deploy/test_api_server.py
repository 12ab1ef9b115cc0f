"""A real kube-apiserver with etcd. It validates and stores objects; with no kubelet, nothing runs."""

import json
import secrets
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import trustme
import yaml

from tests.deploy.chart import EVERYTHING, FROM_VOLUME, NAMESPACE, WRITERS, Helm
from tests.deploy.tools import DEPLOY, attempt, background, run, tool
from tests.support.s3 import free_ports

pytestmark = pytest.mark.full


def definition(group, version, kind):
    """Stands for an operator's own, and accepts any fields."""
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
        },
    }


class Cluster:
    def __init__(self, home):
        self.helm = Helm(home)
        self._kubectl = [tool("kubectl"), f"--namespace={NAMESPACE}"]

    def kubectl(self, *command, given=None):
        return run(*self._kubectl, *command, input=json.dumps(given), env=self.helm.environment)

    def admit_pod(self, spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        command = [*self._kubectl, "create", "--dry-run=server", "--validate=strict", "-f", "-"]
        return attempt(*command, input=json.dumps(pod), env=self.helm.environment)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("cluster")
    cluster, etcd, api_server = Cluster(home), tool("etcd"), tool("kube-apiserver")
    store_port, peer_port, port = free_ports(3)
    store, peer, token = f"http://127.0.0.1:{store_port}", f"http://127.0.0.1:{peer_port}", secrets.token_hex(16)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(home / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := home / "server.pem")
    (home / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    config = {
        "clusters": [
            {"name": "test", "cluster": {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}}
        ],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    Path(cluster.helm.environment["KUBECONFIG"]).write_text(yaml.safe_dump(config))
    etcd_command = [etcd, f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd_command += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
    etcd_command += [f"--initial-cluster=default={peer}"]
    api_command = [
        *(api_server, f"--etcd-servers={store}", "--bind-address=127.0.0.1", f"--secure-port={port}"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
        *(f"--tls-cert-file={pem}", f"--tls-private-key-file={pem}", "--token-auth-file=tokens.csv"),
        *(f"--service-account-key-file={pem}", f"--service-account-signing-key-file={pem}"),
        *("--service-account-issuer=test", "--authorization-mode=RBAC"),
    ]

    def store_is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"{store}/health", trust_env=False).is_success

    def api_is_up():
        return attempt(tool("kubectl"), "get", "--raw=/readyz", env=cluster.helm.environment).returncode == 0

    with background(etcd_command, home / "etcd.log", store_is_up), background(api_command, home / "api.log", api_is_up):
        cluster.kubectl("create", "namespace", NAMESPACE)
        cluster.kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
        cluster.kubectl("create", "serviceaccount", "default")
        for kind in (
            ("monitoring.coreos.com", "v1", "ServiceMonitor"),
            ("monitoring.coreos.com", "v1", "PrometheusRule"),
            ("serving.kserve.io", "v1alpha1", "ServingRuntime"),
            ("serving.kserve.io", "v1beta1", "InferenceService"),
        ):
            cluster.kubectl("create", "-f", "-", given=definition(*kind))
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield cluster


def test_the_chart_installs_and_upgrades_and_its_pods_meet_the_restricted_standard(cluster):
    kinds = "deployments,services,serviceaccounts,configmaps,pdb,hpa,networkpolicies,servicemonitors,prometheusrules"
    for action, values in (("install", FROM_VOLUME), ("upgrade", EVERYTHING | WRITERS), ("upgrade", FROM_VOLUME)):
        done = cluster.helm.attempt(action, "freshrank", values=values)
        assert done.returncode == 0, done.stderr
        assert "unknown field" not in done.stderr
        listing = cluster.kubectl("get", kinds, "--selector=app.kubernetes.io/instance=freshrank", "--output=json")
        stored = {(one["kind"], one["metadata"]["name"]): one for one in json.loads(listing)["items"]}
        assert stored.keys() == cluster.helm.render(values).keys()
        for pod in (one["spec"]["template"]["spec"] for (kind, _), one in stored.items() if kind == "Deployment"):
            admitted = cluster.admit_pod(pod)
            assert admitted.returncode == 0, admitted.stderr
    assert "violates PodSecurity" in cluster.admit_pod(pod | {"securityContext": {}}).stderr


def test_the_kserve_runtime_describes_a_valid_restricted_pod(cluster):
    cluster.kubectl("apply", "-f", DEPLOY / "kserve")
    spec = json.loads(cluster.kubectl("get", "servingruntime/freshrank", "--output=json"))["spec"]
    admitted = cluster.admit_pod({"containers": spec["containers"], "volumes": spec["volumes"]})
    assert admitted.returncode == 0, admitted.stderr
