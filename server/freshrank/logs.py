"""Logging for the processor and its gateways: one line an event, on standard error, in UTC."""

import logging
import time


def configure_logging() -> None:
    formatter = logging.Formatter("%(asctime)s.%(msecs)03dZ %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("freshrank", "session_group"):
        logging.getLogger(package).setLevel(logging.INFO)
