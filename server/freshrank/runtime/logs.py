"""Logging for the processor and its gateways: one line an event, on standard error, in UTC."""

import logging
import re
import textwrap
import time
from typing import Any

import msgspec

from session_group.tensors import quote

# What would end a line or steer a terminal, and the bytes of a file name that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def _escape(line: str) -> str:
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), line)


class _Text(logging.Formatter):
    """`extra={"fields": {...}}` adds named values to a line."""

    converter = staticmethod(time.gmtime)
    default_time_format, default_msec_format = "%Y-%m-%dT%H:%M:%S", "%s.%03dZ"

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        named = [f"{name}={quote(value) if isinstance(value, str) else value}" for name, value in fields.items()]
        return _escape(" ".join([self.formatTime(record), record.levelname, record.message, *named]))

    def formatException(self, ei: Any) -> str:
        """Indented, so that no text in it can pass for an event's line."""
        return "\n".join(f"  {_escape(line)}" for line in super().formatException(ei).split("\n"))


class _Json(_Text):
    def format(self, record: logging.LogRecord) -> str:
        event: dict[str, Any] = {
            "time": self.formatTime(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage().encode(errors="replace").decode(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            event["exception"] = textwrap.dedent(self.formatException(record.exc_info))
        return msgspec.json.encode(event).decode()


def configure_logging(form: str = "text", level: str = "info") -> None:
    """Libraries stay at warnings or above, since their debug lines can hold headers and keys."""
    handler, number = logging.StreamHandler(), logging.getLevelNamesMapping()[level.upper()]
    handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(level=max(number, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # it warns once for each malformed request, without bound
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_lost_caller)
    for package in ("freshrank", "session_group"):
        logging.getLogger(package).setLevel(number)


def _is_not_a_lost_caller(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when a call ends just as its reply is sent, which any caller can bring about."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")
