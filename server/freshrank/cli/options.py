"""The options that several commands take, declared once."""

from pathlib import Path
from typing import Annotated, Any

import typer

# The headings in `--help`.
RUN, REQUESTS, SERVER, URL = "The run", "Requests", "A model's path", "A running server"


def option(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


Scenario = Annotated[str | None, option(RUN, "server (default), single-stream, multi-stream or offline.")]
LatencyMs = Annotated[float | None, option(RUN, "The bound on p99. Default: the workload's, or 100.")]
DurationS = Annotated[float | None, option(RUN, "Seconds to measure. Default: 10.", "--duration")]
WarmupS = Annotated[float | None, option(RUN, "Seconds of load before that. Default: 1.", "--warmup")]
Protocol = Annotated[str | None, option(RUN, "grpc (default), http, http-json or in-process.")]
Model = Annotated[str | None, option(RUN, "The model's name, in a repository or on a server.")]
Concurrency = Annotated[int | None, option(RUN, "Requests in flight when offline. Default: 64.")]
Processes = Annotated[int | None, option(RUN, "Processes that send. Default: as the rate needs.")]
Requests = Annotated[str | None, option(REQUESTS, "NPZ, JSON Lines, CSV, Parquet, or a log's folder.", metavar="FILE")]
GroupBy = Annotated[str | None, option(REQUESTS, "What tells its requests apart.", metavar="COLUMN")]
Samples = Annotated[int | None, option(REQUESTS, "How many different requests to use.")]
Ids = Annotated[str | None, option(REQUESTS, "How ids are drawn: uniform (default) or zipf.")]
Length = Annotated[int | None, option(REQUESTS, "The size of free axes such as a history's.")]
TableRows = Annotated[int | None, option(REQUESTS, "Of a workload's tables. Default: 100,000.")]
Overrides = Annotated[
    list[str] | None, option(SERVER, "A model setting. May be repeated.", "--set", metavar="KEY=VALUE")
]
Gateways = Annotated[int | None, option(SERVER, "As for serve.")]
Device = Annotated[str | None, option(SERVER, "As for serve.")]
StateDir = Annotated[Path | None, option(SERVER, "As for serve.", metavar="FOLDER")]
TokenFile = Annotated[
    Path | None, option(URL, "Holds the server's token; by default FRESHRANK_TOKEN does.", metavar="FILE")
]
Tls = Annotated[bool, option(URL, "Use TLS, trusting the public authorities.", "--tls")]
TlsCa = Annotated[Path | None, option(URL, "Use TLS, trusting this authority.", metavar="FILE")]
TlsCert = Annotated[Path | None, option(URL, "The certificate for mutual TLS.", metavar="FILE")]
TlsKey = Annotated[Path | None, option(URL, "The key for mutual TLS.", metavar="FILE")]
