"""Freshrank beside bare ONNX Runtime, Triton and MLServer, on the same machine, models and requests.

Each peer is installed with pip under .tools/peers on first use, listens on loopback only, and gets a short search
over its settings. Its scores are checked against the original graph's. A peer that fails is recorded, and the rest go
on. Use a quiet machine.

To add a Triton of your own, with its native backend, serve the folder that --write-triton-repository makes, and give
--triton-url and --triton-pid.
"""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from benchmarks import harness
from benchmarks.peers.processes import is_loopback
from benchmarks.peers.results import LABELS
from freshrank.loadgen.workloads import WORKLOADS

_WORKLOADS = [name for name, shape in WORKLOADS.items() if shape.candidates.least == shape.candidates.most]
_PEERS = [peer for peer in LABELS if peer != "triton-url"]


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = harness.parser(__doc__)
    parser.prog = "python -m benchmarks.peers"

    def names(flag: str, known: list[str], default: list[str]) -> None:
        text = f"some of {', '.join(known)}, with commas between (default: {', '.join(default)})"
        parser.add_argument(flag, type=_names(known), default=default, metavar="NAMES", help=text)

    def count(flag: str, kind: Callable[[str], float], least: float, most: float, default: float, text: str) -> None:
        convert = _bounded(kind, least, most)
        parser.add_argument(flag, type=convert, default=default, metavar="N", help=f"{text} (default: {default})")

    names("--workloads", _WORKLOADS, ["rank", "dcn", "small"])
    names("--peers", _PEERS, _PEERS)
    count("--rounds", int, 1, 100, 3, "times that each peer is started and measured")
    count("--seconds", float, 0.1, 120, 5, "of each load; LoadGen goes on until it has sent 459 requests")
    count("--loadgen-rounds", int, 0, 100, 3, "how many of the rounds measure the peak rate and p99 too")
    count("--trials", int, 1, 12, 6, "in each search for the peak rate")
    count("--tries", int, 1, 10, 4, "the most choices of settings to try for each peer")
    count("--minutes", float, 0, 1440, 240, "after the first round, begin none that would end later than this")
    add = parser.add_argument
    add("--chart", type=_new_file, metavar="FILE.svg", help="draw the CPU figures")
    add("--from", type=Path, dest="saved", metavar="FILE.json", help="show what --json printed, and measure nothing")
    add("--install", action="store_true", help="make the peers' environments, and measure nothing")
    add("--triton-url", type=_address, metavar="HOST:PORT", help="the gRPC port of your own Triton, on loopback")
    add("--triton-pid", type=int, metavar="PID", help="its process id, for CPU and memory")
    add("--write-triton-repository", type=Path, metavar="FOLDER", help="write the workloads for it, and stop")
    arguments = parser.parse_args(words)
    if (pid := arguments.triton_pid) is not None:
        if not arguments.triton_url:
            parser.error("--triton-pid needs --triton-url")
        if not 0 < pid < 2**31 or not psutil.pid_exists(pid):
            parser.error(f"--triton-pid: there is no process {pid}")
    if arguments.triton_url:
        arguments.peers = [*arguments.peers, "triton-url"]
    return arguments


def _names(known: Sequence[str]) -> Callable[[str], list[str]]:
    def convert(text: str) -> list[str]:
        names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
        if not names or not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"{text!r} must be some of {', '.join(known)}")
        return names

    return convert


def _bounded(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text} must be from {least} to {most}")
        return value

    return number


def _new_file(text: str) -> Path:
    if not (path := Path(text).expanduser()).parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
    return path


def _address(text: str) -> str:
    match = re.fullmatch(r"(?:\w+://)?((.+):(\d{1,5}))/?", text.strip().lower())
    if not match or not is_loopback(match[2]) or not 0 < int(match[3]) < 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} must be a port on this machine's loopback, such as 127.0.0.1:8001")
    return match[1]
