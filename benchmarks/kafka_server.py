"""A real Kafka broker on loopback. The tests use it too."""

import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from benchmarks.s3_server import free_ports

MISSING = "Kafka needs `java` on PATH and its libraries in .tools/kafka; `make tools` installs those, with `mvn`"
_LIBRARIES = Path(__file__).resolve().parents[1] / ".tools" / "kafka"
# A short-lived JVM starts sooner without the optimising compiler.
_JAVA = ("java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", f"{_LIBRARIES}/*")
_START_S = 120


def is_installed() -> bool:
    return bool(shutil.which("java")) and _LIBRARIES.is_dir()


class Broker:
    """Keeps its files in `home`. With `secured`, its settings, it has a second listener, named SECURED."""

    def __init__(self, home: Path, secured: Mapping[str, str] | None = None) -> None:
        self._port, controller, other = free_ports(3)
        self.address, self.secured_address = f"127.0.0.1:{self._port}", f"127.0.0.1:{other}"
        self._home = home
        self._process: subprocess.Popen[bytes] | None = None
        listeners = f"PLAINTEXT://{self.address}" + (f",SECURED://{self.secured_address}" if secured else "")
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@127.0.0.1:{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"{listeners},CONTROLLER://127.0.0.1:{controller}",
            "advertised.listeners": listeners,
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SECURED:SASL_SSL",
            "log.dirs": home / "data",
            "log.cleaner.dedupe.buffer.size": 2**21,
            "auto.create.topics.enable": "false",
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            **(secured or {}),
        }
        self._settings = home / "server.properties"
        self._settings.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        storage = ["kafka.tools.StorageTool", "format", f"--cluster-id=A{secrets.token_hex(10)}A"]
        subprocess.run([*_JAVA, *storage, f"--config={self._settings}"], check=True, capture_output=True)

    def start(self) -> None:
        with (log := self._home / "output.log").open("ab") as output:
            self._process = subprocess.Popen([*_JAVA, "kafka.Kafka", self._settings], stdout=output, stderr=output)
        deadline = time.monotonic() + _START_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, KafkaException), socket.create_connection(("127.0.0.1", self._port)):
                if self.admin().list_topics(timeout=5).brokers:
                    return
            time.sleep(0.1)
        raise RuntimeError(f"Kafka did not start:\n{log.read_text()[-3000:]}")

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def admin(self) -> AdminClient:
        return AdminClient({"bootstrap.servers": self.address, "log_level": 2})

    def create_topic(self, partitions: int = 1, name: str = "") -> str:
        admin, name = self.admin(), name or f"updates-{secrets.token_hex(4)}"
        admin.create_topics([NewTopic(name, partitions, 1)])[name].result(_START_S)
        deadline = time.monotonic() + _START_S
        while name not in admin.list_topics(timeout=_START_S).topics and time.monotonic() < deadline:
            time.sleep(0.02)
        return name


@contextmanager
def kafka(home: Path, secured: Mapping[str, str] | None = None) -> Iterator[Broker]:
    broker = Broker(home, secured)
    try:
        broker.start()
        yield broker
    finally:
        broker.kill()
