"""The token and the TLS with which a running server is called. Neither goes into a result."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from freshrank.config.access import callers_token
from freshrank_client import ConfigurationError, Tls
from freshrank_client._targets import channel_options, read_credentials
from session_group.errors import SettingsError


@dataclass(frozen=True)
class Security:
    """The flags of the same names, which `freshrank predict` has too."""

    token_file: Path | None = None
    tls: bool = False
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None

    def headers(self) -> dict[str, str]:
        token = callers_token(self.token_file)
        return {"authorization": f"Bearer {token}"} if token else {}

    def checked_tls(self, by_url: bool) -> Tls | None:
        """A bad file is found here, where it can be named, and not in a sending process."""
        if not (by_url or self.tls or self.tls_ca or self.tls_cert or self.tls_key):
            return None
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SettingsError("mutual TLS needs both --tls-cert and --tls-key")
        ca, cert, key = (path and path.expanduser() for path in (self.tls_ca, self.tls_cert, self.tls_key))
        tls = Tls(ca, cert, key)
        try:
            read_credentials(tls)
            ssl_context(tls)
        except (ConfigurationError, OSError) as error:
            raise SettingsError(f"--tls-ca, --tls-cert or --tls-key cannot be used: {error}") from None
        return tls


def ssl_context(tls: Tls | None) -> ssl.SSLContext | None:
    if tls is None:
        return None
    context = ssl.create_default_context(cafile=tls.ca)
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key, password="")  # with none, OpenSSL would ask at the terminal
    return context


def open_channel(address: str, tls: Tls | None) -> Any:
    if tls is None:
        return grpc.insecure_channel(address, channel_options(address))
    return grpc.secure_channel(address, read_credentials(tls), channel_options(address))
