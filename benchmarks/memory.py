"""How much a server's memory grows with its tables, with 4 sessions and 2 gateways, after load.

The same server runs `rank` with tiny tables and with full ones; the difference is set against that of the tables.
"""

from benchmarks import harness, traffic
from freshrank.loadgen.spec import DEFAULT_ROWS
from freshrank.runtime.launch import launch


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, default=DEFAULT_ROWS, help="in each of the full tables")
    arguments, used, tables = parser.parse_args(), [], []
    for rows in (100, arguments.rows):
        with harness.scratch() as root:
            folder = harness.write_workload("rank", root, rows)
            with launch(folder, "--device=cpu", "--gateways=2", overrides=["sessions=4"]) as server:
                traffic.closed_loop(
                    server.grpc, traffic.serialise("rank", harness.make_requests("rank", 512, rows=rows)), 3
                ).checked()
                harness.await_loader_exit(server.pid)
                used.append(harness.memory_bytes(server.pid))
                tables.append(sum(table.bytes for table in server.status()[0].tables))
    result = {
        "tables_mb": tables[1] / 1e6,
        "server_with_tiny_tables_mb": used[0] / 1e6,
        "server_mb": used[1] / 1e6,
        "growth_over_tables": (used[1] - used[0]) / (tables[1] - tables[0]),
    }
    harness.report([result], arguments.json)


if __name__ == "__main__":
    main()
