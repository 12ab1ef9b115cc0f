"""Does a kubelet's work for one container, as a plain process: volumes become folders, and paths move into them."""

import re
import ssl
from contextlib import contextmanager

import httpx

from tests.deploy.chart import environment_of
from tests.deploy.tools import attempt, background


class Pod:
    def __init__(self, spec, image, root, secrets=None, claims=None):
        """`secrets` maps names to {key: text}, and `claims` maps names to folders."""
        (self.container,) = spec["containers"]
        self.log, self._image, self._root = root / "log", image, root
        self._mounts = "|".join(re.escape(mount["mountPath"]) for mount in self.container["volumeMounts"])
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            folder, volume = root / mount["mountPath"][1:], volumes[mount["name"]]
            folder.parent.mkdir(parents=True, exist_ok=True)
            if claim := volume.get("persistentVolumeClaim"):
                folder.symlink_to(claims[claim["claimName"]])
                continue
            folder.mkdir()
            for item in volume.get("secret", {}).get("items", ()):
                (folder / item["path"]).write_text(secrets[volume["secret"]["secretName"]][item["key"]])
        variables = dict(image.environment)
        for source in self.container.get("envFrom", ()):
            variables |= secrets[source["secretRef"]["name"]]
        variables |= environment_of(self.container)
        variables.setdefault("TMPDIR", "/tmp")
        self.environment = {name: self._moved(value) for name, value in variables.items()}
        self.environment["PATH"] = variables["PATH"]
        assert self.environment["FRESHRANK_HOST"] == "127.0.0.1"

    def _moved(self, text):
        return re.sub(rf"(^|=)(?=({self._mounts})(/|$))", lambda found: f"{found[1]}{self._root}", text)

    def port(self, name):
        return {port["name"]: port["containerPort"] for port in self.container.get("ports", ())}.get(name, name)

    def execute(self, *command):
        return attempt(*map(self._moved, command), env=self.environment)

    def probe(self, kind):
        probe = self.container[f"{kind}Probe"]
        if "exec" in probe:
            return self.execute(*probe["exec"]["command"]).returncode == 0
        get = probe["httpGet"]
        url = f"{get.get('scheme', 'HTTP').lower()}://127.0.0.1:{self.port(get['port'])}{get['path']}"
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # as a kubelet's is
        unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
        try:
            return httpx.get(url, verify=unverified, trust_env=False, timeout=probe["timeoutSeconds"]).is_success
        except httpx.TransportError:
            return False

    @contextmanager
    def started(self):
        command = [*self._image.entrypoint, *map(self._moved, self.container["args"])]
        first = "startup" if "startupProbe" in self.container else "liveness"
        with background(command, self.log, lambda: self.probe(first), self.environment) as process:
            yield process
