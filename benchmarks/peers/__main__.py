"""The command: measure, or read saved results, and then print and draw."""

import argparse
import shlex
import signal
import sys
import time
from pathlib import Path

import msgspec

from benchmarks import harness
from benchmarks.peers import table, triton
from benchmarks.peers.arguments import parse
from benchmarks.peers.environments import install
from benchmarks.peers.mlserver import MLSERVER
from benchmarks.peers.processes import PeerError
from benchmarks.peers.results import LABELS, Comparison
from benchmarks.peers.rounds import Effort, Rounds
from benchmarks.peers.servers import FRESHRANK, FRESHRANK_INT8


def measure(arguments: argparse.Namespace, command: str) -> Comparison:
    """An interrupt ends the run, and keeps what has been measured."""
    servers = {
        "freshrank": FRESHRANK,
        "freshrank-repeated": FRESHRANK,
        "freshrank-int8": FRESHRANK_INT8,
        "triton": triton.TRITON,
        "triton-url": triton.own(arguments.triton_url, arguments.triton_pid),
        "mlserver": MLSERVER,
    }
    failures = install(arguments.peers)
    effort = Effort(arguments.seconds, arguments.trials, arguments.tries, arguments.loadgen_rounds)
    deadline, runs = time.monotonic() + 60 * arguments.minutes, list[Rounds]()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with harness.scratch() as root:
        try:
            for name in arguments.workloads:
                runs.append(Rounds(name, root, arguments.peers, servers, effort))
                for entry in runs[-1].result.entries:
                    entry.failure = failures.get(entry.peer)
                runs[-1].tune()
            for rounds in runs * arguments.rounds:
                if not rounds.result.rounds or time.monotonic() + rounds.next_round_s() < deadline:
                    rounds.run_round()
        except KeyboardInterrupt:
            harness.progress("interrupted: these are the figures so far")
    return Comparison(harness.hardware(), command, [rounds.result for rounds in runs])


def read(path: Path) -> Comparison:
    try:
        comparison = msgspec.json.decode(path.read_text("utf-8-sig"), type=Comparison)
    except ValueError as error:
        raise ValueError(f"{path} is not what --json prints: {error}") from None
    if unknown := {entry.peer for workload in comparison.workloads for entry in workload.entries} - set(LABELS):
        raise ValueError(f"{path} has the peer {min(unknown)!r}; the peers are {', '.join(LABELS)}")
    return comparison


def run(arguments: argparse.Namespace, command: str) -> None:
    if arguments.write_triton_repository:
        triton.write_repository(arguments.write_triton_repository, arguments.workloads)
    elif arguments.install:
        if failures := install(arguments.peers):
            raise PeerError("\n".join(f"{peer}: {why}" for peer, why in failures.items()))
    else:
        comparison = read(arguments.saved) if arguments.saved else measure(arguments, command)
        as_json = msgspec.json.format(msgspec.json.encode(comparison), indent=1).decode()
        print(as_json if arguments.json else table.render(comparison))
        if arguments.chart:
            from benchmarks.peers import chart  # matplotlib is needed for nothing else

            arguments.chart.write_text(chart.render(comparison), "utf-8")


def main(words: list[str]) -> None:
    try:
        run(parse(words), shlex.join(["python", "-m", "benchmarks.peers", *words]))
    except (OSError, ValueError, PeerError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
