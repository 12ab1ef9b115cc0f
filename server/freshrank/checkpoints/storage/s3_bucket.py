"""The way to an S3-compatible bucket: credentials, time limits, retries and the wording of its errors."""

import os
import re
from datetime import timedelta

import obstore.store
from obstore.exceptions import BaseError

from freshrank.checkpoints.storage.store import BLOCK_BYTES
from session_group.errors import SettingsError
from session_group.tensors import quote

RETRY_S = 10.0  # how long a failed request goes on being tried
FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.1, 2.0
REQUEST_S, CONNECT_S = 60.0, 5.0
SLOWEST_BYTES_PER_S = 2**18
_LONGEST_RETRY_S = 240  # a retry reuses the first signature, which expires
INSTANCE_CREDENTIALS = "FRESHRANK_S3_INSTANCE_CREDENTIALS"
_FIXES = {
    "AccessDenied": "check what these credentials may do in the bucket",
    "InvalidAccessKeyId": "check AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "check AWS_SECRET_ACCESS_KEY and AWS_REGION",
    "NoSuchBucket": "create the bucket, or check its name and AWS_ENDPOINT_URL",
}


class Bucket:
    """Configured by the usual `AWS_*` variables, and shared by the stores of all its folders."""

    def __init__(self, name: str, url: str) -> None:
        if not _has_credentials():
            raise SettingsError(
                f"no credentials for {quote(url)}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
                f"AWS_SKIP_SIGNATURE=true for a public bucket, or {INSTANCE_CREDENTIALS}=true for the machine's role"
            )
        endpoint = next(filter(None, map(os.getenv, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))), "")
        if endpoint and not endpoint.lower().startswith(("http://", "https://")):
            raise SettingsError(f"the S3 endpoint {quote(endpoint)} must start with http:// or https://")
        self.name, self.endpoint = name, endpoint.rstrip("/")
        self.creates_exclusively = False  # until a probe has shown it
        self._clients: dict[int, obstore.store.S3Store] = {}
        try:
            self.client()
        except (BaseError, ValueError) as error:
            raise SettingsError(f"cannot open {quote(url)}: {explained(error)}") from error

    def client(self, moving_bytes: int = 0) -> obstore.store.S3Store:
        """A client whose time limit allows for so many bytes on the link at once.

        The limit belongs to a client and not to a request, so there is a client for each power of two.
        """
        allowed_bytes = 1 << (moving_bytes - 1).bit_length() if moving_bytes > BLOCK_BYTES else 0
        if allowed_bytes not in self._clients:
            transfer_s = allowed_bytes / SLOWEST_BYTES_PER_S
            self._clients[allowed_bytes] = obstore.store.S3Store(
                self.name,
                config={"endpoint": self.endpoint} if self.endpoint else {},
                client_options={
                    "allow_http": self.endpoint.lower().startswith("http://"),
                    "connect_timeout": timedelta(seconds=CONNECT_S),
                    "timeout": timedelta(seconds=REQUEST_S + transfer_s),
                },
                retry_config={
                    "max_retries": 30,
                    "retry_timeout": timedelta(seconds=min(RETRY_S + transfer_s, _LONGEST_RETRY_S)),
                    "backoff": {
                        "init_backoff": timedelta(seconds=FIRST_BACKOFF_S),
                        "max_backoff": timedelta(seconds=LONGEST_BACKOFF_S),
                        "base": 4,  # each pause is drawn at random, up to this many times the last
                    },
                },
            )
        return self._clients[allowed_bytes]


def is_switched_on(variable: str) -> bool:
    return os.getenv(variable, "").lower() in ("1", "true", "yes", "on")


def http_status(error: Exception) -> int | None:
    """What the store answered; None if no answer came. obstore's error classes do not tell 409 from 412."""
    found = re.search(r"status code: (\d{3})", str(error))
    return int(found[1]) if found else None


def explained(error: Exception) -> str:
    """The store's own code for the fault, in place of the document that carries it."""
    if not (found := re.search(r"<Code>(\w{1,64})</Code>", str(error))):
        return str(error).partition("\n\nDebug source")[0].replace("\n", " ")[:500]
    return f"the store answered {found[1]}" + (f"; {_FIXES[found[1]]}" if found[1] in _FIXES else "")


def _has_credentials() -> bool:
    """Without any of these, the client would ask the cloud's metadata address."""
    sources = (
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    )
    switches = "AWS_SKIP_SIGNATURE", INSTANCE_CREDENTIALS
    return any(all(map(os.getenv, names)) for names in sources) or any(map(is_switched_on, switches))
