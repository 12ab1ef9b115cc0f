"""What the prediction log and traces add to the server's CPU for each gRPC request of `rank`, at 16 in flight.

Two servers take turns, round by round: a plain one, and one with the variant. A logged round lasts until its last row
is in a file. `traces-off` sets the variables and `OTEL_SDK_DISABLED`, so its ratio also shows the noise of the method.
"""

import argparse
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from benchmarks import harness, traffic
from freshrank.loadgen.spec import DEFAULT_ROWS
from freshrank.runtime.launch import Server, launch

VARIANTS: dict[str, dict[str, str]] = {
    "log": {"OTEL_SDK_DISABLED": "true"},
    "traces-off": {"OTEL_SDK_DISABLED": "true"},
    "traces-1%": {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"},
    "traces-all": {},
}


class _Collector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.end_headers()


@contextmanager
def _collector() -> Iterator[dict[str, str]]:
    """Gives the variables that send spans to a receiver on loopback, which discards them."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{server.server_port}/v1/traces",
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
        }
        server.shutdown()


def _cpu_s(server: Server, bodies: list[bytes], seconds: float) -> float:
    before = harness.cpu_seconds(server.pid)
    answered = len(traffic.closed_loop(server.grpc, bodies, seconds).checked().latencies)
    while (log := server.status()[0].prediction_log) and log.pending_rows:
        time.sleep(0.25)
    if log and any(log.dropped_rows.values()):
        raise RuntimeError(f"rows were dropped: {log.dropped_rows}")
    return (harness.cpu_seconds(server.pid) - before) / answered


def measure(folder: Path, precision: str, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    bodies = traffic.serialise("rank", harness.make_requests("rank", 512, rows=arguments.table_rows))
    settings = [f"precision={precision}"]
    logging = [f"prediction_log={folder.parent / 'log'}", f"prediction_log_interval_s={arguments.seconds}"]
    with _collector() as otel, launch(folder, "--device=cpu", overrides=settings) as plain:
        for variant in arguments.variants:
            harness.progress(f"{precision} {variant}")
            overrides = settings + logging * (variant == "log")
            with launch(folder, "--device=cpu", overrides=overrides, env=otel | VARIANTS[variant]) as varied:
                for server in (plain, varied):
                    harness.await_loader_exit(server.pid)
                    _cpu_s(server, bodies, 0.5)
                rounds = [
                    [_cpu_s(server, bodies, arguments.seconds) for server in (plain, varied)]
                    for _ in range(arguments.rounds)
                ]
            ratios = [ours / base for base, ours in rounds]
            yield {
                "precision": precision,
                "variant": variant,
                "plain_us": harness.median([base for base, _ in rounds]) * 1e6,
                "variant_us": harness.median([ours for _, ours in rounds]) * 1e6,
                "ratio": harness.median(ratios),
                "spread": harness.spread(ratios),
            }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS, metavar="NAME")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of load on each server in each round")
    parser.add_argument("--table-rows", type=int, default=DEFAULT_ROWS)
    arguments = parser.parse_args()
    with harness.scratch() as root:
        folder = harness.write_workload("rank", root, arguments.table_rows)
        harness.write_warmup(folder, harness.make_requests("rank", 200, seed=1, rows=arguments.table_rows))
        rows = [row for precision in arguments.precisions for row in measure(folder, precision, arguments)]
    harness.report(rows, arguments.json)


if __name__ == "__main__":
    main()
