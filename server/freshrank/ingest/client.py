"""The Kafka client library, which is optional, and its properties."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from session_group.errors import FreshrankError, SettingsError

_MAX_FILE_BYTES = 2**20


class TopicError(FreshrankError):
    """Kafka refuses, or the topic no longer has what is needed."""


def library() -> Any:
    try:
        import confluent_kafka.admin
    except ImportError as error:
        raise SettingsError("Kafka's client is not installed; run `pip install 'freshrank[kafka]'`") from error
    return confluent_kafka


def connect(kind: Any, brokers: str, properties: Mapping[str, Any]) -> Any:
    """A client of that kind. The library's own log is off unless asked for, since its errors are reported."""
    if not brokers.strip():
        raise SettingsError("no Kafka broker is named; give HOST:PORT")
    if "://" in brokers:
        raise SettingsError("give Kafka's brokers as HOST:PORT, with no scheme; TLS and SASL go in the properties")
    quiet = {} if "debug" in properties else {"log_level": 2}
    try:
        return kind(
            {
                "client.id": "freshrank",
                "socket.nagle.disable": True,
                **quiet,
                **properties,
                "bootstrap.servers": brokers,
            }
        )
    except library().KafkaException as error:
        raise SettingsError(f"Kafka's client refuses its properties: {error.args[0].str()}") from None


def read_properties(path: Path) -> dict[str, str]:
    """Lines of NAME=VALUE. No error repeats a line, which may hold a password."""
    try:
        with path.expanduser().open("rb") as file:
            if len(data := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
                raise SettingsError(f"{path} has over {_MAX_FILE_BYTES} bytes, so it is not a file of properties")
        lines = data.decode("utf-8-sig").split("\n")
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError:
        raise SettingsError(f"{path} is not UTF-8; save it as that") from None
    properties = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith(("#", "!")):
            name, equals, value = line.partition("=")
            if not equals or len(name.split()) != 1 or ":" in name:
                raise SettingsError(f"line {number} of {path} is not NAME=VALUE")
            properties[name.strip()] = value.strip()
    return properties
