"""Finds the replicas behind a name. gRPC would take them in turn, with no way to avoid one that stalls."""

import ipaddress
import os
import re
import socket
from contextlib import suppress

_NAME = re.compile(r"(?:dns:(?://(?P<server>[^/]*)/)?)?(?P<host>[\w.-]+):(?P<port>\d+)")
_LIST = re.compile(r"(ipv[46]):(.+,.+)")
_A_RECORD = re.compile(rb"\x00\x01\x00\x01.{4}\x00\x04(.{4})", re.DOTALL)  # type, class, lifetime, length, address
_QUERY_TIMEOUT_S = 5


def may_have_several(target: str) -> bool:
    if not (name := _NAME.fullmatch(target)):
        return bool(_LIST.fullmatch(target))
    with suppress(ValueError):
        ipaddress.ip_address(name["host"])
        return False
    return not _is_proxied(name["host"])


def authority(target: str) -> str:
    """The `host:port` that the replicas' certificates are checked against."""
    name = _NAME.fullmatch(target)
    return f"{name['host']}:{name['port']}" if name else target.partition(":")[2]


def look_up(target: str) -> list[str]:
    """The addresses in gRPC's form; none if the lookup fails. It blocks."""
    if listed := _LIST.fullmatch(target):
        return [f"{listed[1]}:{address}" for address in listed[2].split(",")]
    name = _NAME.fullmatch(target)
    assert name
    try:
        if name["server"]:
            hosts = _ask(name["server"], name["host"])
        else:
            hosts = [str(found[4][0]) for found in socket.getaddrinfo(name["host"], None, type=socket.SOCK_STREAM)]
    except (OSError, ValueError):
        return []
    port = name["port"]
    return [f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}" for host in dict.fromkeys(hosts)]


def _ask(server: str, host: str) -> list[str]:
    """One query for IPv4 addresses, to the DNS server that a target such as `dns://10.0.0.2/name:8001` names."""
    labels = b"".join(bytes([len(label)]) + label for label in host.encode("idna").split(b".") if label)
    query = os.urandom(2) + b"\1\0\0\1" + bytes(6) + labels + b"\0\0\1\0\1"  # one question, with recursion
    server, _, port = server.partition(":")
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.settimeout(_QUERY_TIMEOUT_S)
        udp.connect((server, int(port or 53) % 2**16))
        udp.send(query)
        reply = udp.recv(2**16)
    if len(reply) < len(query) or reply[:2] != query[:2] or reply[2] & 2:  # not ours, or cut short
        return []
    return list(map(socket.inet_ntoa, _A_RECORD.findall(reply, len(query))))


def _is_proxied(host: str) -> bool:
    """By the variables that gRPC reads. A proxy looks the name up itself."""
    exempt = (os.getenv("no_grpc_proxy") or os.getenv("no_proxy", "")).replace(",", " ").split()  # noqa: SIM112
    return any(map(os.getenv, ("grpc_proxy", "https_proxy", "http_proxy"))) and not host.endswith(
        ("localhost", *exempt)
    )
