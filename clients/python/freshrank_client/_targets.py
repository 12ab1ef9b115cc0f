"""Addresses as people write them, and the security of the connections to them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from freshrank_client._errors import ConfigurationError

DEFAULT_PORT = 8001
MAX_TARGETS = 256

_SCHEME = re.compile(r"(grpc|http)(s?)://", re.IGNORECASE)
_RESOLVER = re.compile(r"(dns|ipv4|ipv6|unix|unix-abstract):(?!\d+$)")
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.%\w]+\]|[\w.-]+)(?::(\d{1,5}))?")

Pem: TypeAlias = str | os.PathLike[str] | bytes


@dataclass(frozen=True, repr=False)  # `key` may be the secret itself
class Tls:
    """Each PEM is a file's path, or its content as `bytes`.

    `ca` signed the server's certificate; by default the public authorities are trusted. `cert` and `key` are this
    client's own, for mutual TLS. `server_name` is the name in the server's certificate, if the address is another.
    """

    ca: Pem | None = None
    cert: Pem | None = None
    key: Pem | None = None
    server_name: str | None = None


def channel_options(target: str) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", -1),
        # Channels to one target otherwise share a connection, and so a gateway.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 2000),
        # A proxy named in the environment cannot reach this machine's loopback, and takes no list of addresses.
        ("grpc.enable_http_proxy", int(not target.startswith(("127.", "localhost:", "[::1]:", "ipv4:", "ipv6:")))),
    ]


def parse_targets(targets: str | Sequence[str]) -> tuple[list[str], bool]:
    """The addresses in gRPC's form, and whether their scheme asks for TLS."""
    addresses, secure = [], False
    for text in [targets] if isinstance(targets, str) else targets:
        if not isinstance(text, str):
            raise ConfigurationError(f"address {text!r} is not text; write it as 'host:port'")
        if _RESOLVER.match(text.strip()):
            addresses.append(text.strip())
            continue
        for part in filter(None, re.split(r"[\s,;]+", text)):
            scheme = _SCHEME.match(part)
            secure |= bool(scheme and scheme[2])
            address = _ADDRESS.fullmatch(part[scheme.end() if scheme else 0 :].removesuffix("/"))
            if not address or not 0 < int(address[2] or DEFAULT_PORT) < 2**16:
                raise ConfigurationError(f"address {part!r} is not 'host:port', such as 'localhost:{DEFAULT_PORT}'")
            addresses.append(f"{address[1]}:{address[2] or DEFAULT_PORT}")
    if not 0 < len(addresses) <= MAX_TARGETS:
        raise ConfigurationError(f"give 1 to {MAX_TARGETS} addresses, not {len(addresses)}")
    return list(dict.fromkeys(addresses)), secure


def read_credentials(tls: Tls) -> Any:
    if (tls.cert is None) != (tls.key is None):
        raise ConfigurationError("mutual TLS needs both `cert` and `key`")
    return grpc.ssl_channel_credentials(_pem("ca", tls.ca), _pem("key", tls.key), _pem("cert", tls.cert))


def token_metadata(token: str | None) -> tuple[tuple[str, str], ...] | None:
    if token is None:
        return None
    token = token.lstrip("\ufeff").strip()  # as read from a file
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigurationError("the token must be one line of printable ASCII; pass None for no token")
    return (("authorization", f"Bearer {token}"),)


def _pem(field: str, source: Pem | None) -> bytes | None:
    if source is None:
        return None
    if isinstance(source, str) and "-----BEGIN" in source:
        source = source.encode()
    try:
        data = source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    except OSError as error:
        raise ConfigurationError(f"TLS {field}: {error}") from None
    if b"-----BEGIN" not in data:
        raise ConfigurationError(f"TLS {field} is not PEM: it has no -----BEGIN line; convert it with openssl")
    if (wanted := "PRIVATE KEY" if field == "key" else "CERTIFICATE").encode() + b"-----" not in data:
        raise ConfigurationError(f"TLS {field} holds no {wanted.lower()}; check which file is which")
    return data.removeprefix(b"\xef\xbb\xbf")
