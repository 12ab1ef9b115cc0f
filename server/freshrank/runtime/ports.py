"""Claims the three ports before anything else starts.

Gateways share ports by SO_REUSEPORT, which would also let a second server join in unnoticed. So each port is first
bound without it, which fails if anybody is there.
"""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from freshrank.config.server import ServerSettings
from session_group.errors import SettingsError
from session_group.tensors import quote

BACKLOG = 2048


@dataclass(frozen=True)
class Ports:
    http: list[socket.socket]  # listening, one for each front end; it outlives a gateway, so callers wait for the next
    grpc: socket.socket  # only bound, to hold the port: gRPC opens its own sockets
    admin: socket.socket

    @property
    def addresses(self) -> dict[str, str]:
        return {"http": address_of(self.http[0]), "grpc": address_of(self.grpc), "admin": address_of(self.admin)}


def address_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def claim_ports(settings: ServerSettings, front_ends: int) -> Iterator[Ports]:
    family, host = _resolve(settings.host)

    def bind(port: int, shared: bool, over_old_connections: bool = True) -> socket.socket:
        bound = stack.enter_context(socket.socket(family))
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, over_old_connections)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        bound.bind((host, port))
        return bound

    def hold(port: int) -> socket.socket:
        # With SO_REUSEADDR on, another server's probe would pass whenever no gateway listens.
        try:
            return bind(port, shared=True, over_old_connections=False)
        except OSError:
            bound = bind(port, shared=True)
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
            return bound

    def claim(name: str, port: int, count: int, listen: bool) -> list[socket.socket]:
        try:
            with bind(port, shared=False) as probe:
                port = probe.getsockname()[1]
            if not listen:
                return [hold(port)]
            sockets = [bind(port, shared=True) for _ in range(count)]
            for bound in sockets:
                bound.listen(BACKLOG)
        except OSError as error:
            cause = (error.strerror or str(error)).lower().replace("already ", "")
            raise SettingsError(f"cannot listen on {host}:{port}: {cause}; change --{name}-port or --host") from None
        return sockets

    with ExitStack() as stack:
        yield Ports(
            claim("http", settings.http_port, front_ends, listen=True),
            claim("grpc", settings.grpc_port, 1, listen=False)[0],
            claim("admin", settings.admin_port, 1, listen=True)[0],
        )


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """One numeric address for all three ports; IPv4 where a name has both kinds."""
    try:
        found = socket.getaddrinfo(host.strip().strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"setting host: {quote(host)} is not an address or a known name ({error})") from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(address[0])
