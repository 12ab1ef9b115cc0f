"""The server's settings: flags, or `FRESHRANK_*` environment variables."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from session_group.errors import SettingsError
from session_group.machine import usable_cores


class ServerSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FRESHRANK_", frozen=True, extra="forbid")

    host: str = Field("127.0.0.1", description="The address that all three ports listen on.")
    http_port: int = Field(8000, ge=0, le=65535, description="The HTTP port; 0 takes a free one.")
    grpc_port: int = Field(8001, ge=0, le=65535, description="The gRPC port; 0 takes a free one.")
    admin_port: int = Field(8002, ge=0, le=65535, description="The port for metrics and status; 0 takes a free one.")
    gateways: int | None = Field(
        None, ge=0, le=256, description="Front-end processes. By default none on up to three cores, else one in three."
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where models run, unless they say otherwise: auto, cpu or cuda."
    )
    drain_delay_s: float = Field(1, ge=0, le=3600, description="How long to keep accepting requests after SIGTERM.")
    max_request_bytes: int = Field(64 * 2**20, ge=1024, le=2**30, description="The largest request body.")
    max_bytes_in_flight: int = Field(
        256 * 2**20,
        ge=1024,
        le=2**40,
        description="The bytes of large requests and replies that each port of each front end may hold at once. "
        "It is raised to --max-request-bytes if that is more.",
    )
    max_string_bytes: int = Field(2**20, ge=1, le=2**30, description="The longest string in a tensor.")
    max_json_depth: int = Field(64, ge=5, le=512, description="How deeply a request's JSON may be nested.")
    max_connections: int = Field(4096, ge=1, le=2**20, description="Open connections, on each port of each front end.")
    transfer_timeout_s: float = Field(
        60, ge=0.1, le=3600, description="How long a caller may take to send a request, or to read an HTTP reply."
    )
    tls_cert: Path | None = Field(None, description="A PEM certificate chain, which turns TLS on for all three ports.")
    tls_key: Path | None = Field(None, description="Its PEM private key.")
    tls_client_ca: Path | None = Field(None, description="PEM authorities, one of which must have signed each caller.")
    token_file: Path | None = Field(None, description="Holds the token for predicting; or set FRESHRANK_TOKEN.")
    admin_token_file: Path | None = Field(
        None, description="Holds the token for admin actions; or set FRESHRANK_ADMIN_TOKEN."
    )
    grpc_transport: Literal["auto", "native", "grpcio"] = Field(
        "auto", description="What serves gRPC: native, grpcio, or auto for the faster native one where it was built."
    )
    grpc_compression: Literal["none", "gzip", "deflate"] = Field("none", description="How gRPC replies are compressed.")
    log_format: Literal["text", "json"] = Field("text", description="text, or json for one object a line.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="debug, info, warning or error. At debug every request has a line."
    )
    strict_readiness: bool = Field(False, description="Turn ready only once every model found at the start serves.")
    model_control_mode: Literal["poll", "explicit", "none"] = Field(
        "poll",
        description="poll follows the repository. explicit loads and unloads models when callers ask. "
        "none keeps what it loaded at the start.",
    )
    load_model: Annotated[list[str], NoDecode] = Field(
        [], description="Under explicit control, a model to load at the start, or * for all. May be repeated."
    )
    triton_compatible: bool = Field(
        False,
        description="Take Triton's meaning where the default differs: for the timeout parameter, for the order of a "
        "stream's replies, and for the shapes of a model with no config.pbtxt.",
    )
    triton_metrics: bool = Field(False, description="Add Triton's nv_inference_* metrics to /metrics.")
    poll_interval_s: float = Field(1, gt=0, le=3600, description="How often the repository is listed for changes.")
    unload_after_s: float = Field(
        30, ge=0, le=1e9, description="How long a model's folder must be gone before the model is unloaded."
    )
    cache_dir: Path | None = Field(None, description="Where plans are cached; by default the user's cache folder.")
    state_dir: Path | None = Field(None, description="A folder on local disk for tables that do not fit in memory.")

    @field_validator(
        "device", "grpc_transport", "grpc_compression", "log_format", "log_level", "model_control_mode", mode="before"
    )
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("load_model", mode="before")
    @classmethod
    def _models(cls, value: Any, others: ValidationInfo) -> Any:
        """The environment variable separates them with commas."""
        names = [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value
        if names and others.data.get("model_control_mode", "explicit") != "explicit":
            raise ValueError("it needs --model-control-mode explicit")
        if "*" in names and len(names) > 1:
            raise ValueError("* stands for every model, so give no other beside it")
        return names

    @classmethod
    def from_flags(cls, **flags: Any) -> "ServerSettings":
        """A flag that is None was not given, and leaves the choice to the environment."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            raise SettingsError(describe_problems(error)) from None

    @property
    def gateway_count(self) -> int:
        cores = usable_cores()
        return self.gateways if self.gateways is not None else 0 if cores <= 3 else max(2, cores // 3)


def describe_problems(error: ValidationError) -> str:
    return "; ".join(
        f"setting {'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')} "
        + ("(it is not shown)" if "remote_store" in problem["loc"] else f"(got {str(problem['input'])[:80]!r})")
        for problem in error.errors()
    )
