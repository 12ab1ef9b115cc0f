"""What a front end needs to know. A gateway gets it on its standard input, which keeps secrets off command lines."""

from msgspec import Struct

from freshrank.config.access import Tls, Token

# Longer than load balancers keep an idle connection, so that it is never we who close one under a request.
KEEP_ALIVE_S = 620


class Limits(Struct, frozen=True):
    """Each is the server setting of the same name."""

    max_request_bytes: int = 64 * 2**20
    max_bytes_in_flight: int = 256 * 2**20  # never less than `max_request_bytes`
    max_string_bytes: int = 2**20
    max_json_depth: int = 64
    max_connections: int = 4096
    transfer_timeout_s: float = 60


class FrontEndSettings(Struct, frozen=True):
    grpc_address: str
    limits: Limits = Limits()
    tls: Tls | None = None
    token: Token | None = None
    grpc_compression: str = "none"
    log_format: str = "text"
    log_level: str = "info"
    grpc_transport: str = "auto"
    tracing: bool = False  # whether to pass on the callers' trace headers
    triton_compatible: bool = False
