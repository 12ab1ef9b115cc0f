"""Chooses the checks and runs each in a child process, so that a crash or a hang is a finding like any other."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from freshrank.doctor.child import FINDINGS, Check
from freshrank.doctor.finding import Finding
from session_group.errors import SettingsError
from session_group.options import BackendName

_CHILD = (sys.executable, "-P", "-X", "faulthandler", "-m", "freshrank.doctor.child")
_OUTPUT_BYTES = 4000
_GRACE_S = 5  # after its deadline, a check ends itself
_TRIALS: dict[str, BackendName] = {
    **dict.fromkeys(("ranker", "capture", "delta"), "cuda"),
    **dict.fromkeys(("engine", "INT8 engine"), "tensorrt"),
}
_ON_ANY_MACHINE = ("ranker", "delta")


def examine(gpu: int | None, timeout_s: float, child: Sequence[str] = _CHILD) -> list[Finding]:
    """The trials run on `gpu`, by default the first. What they need and lack is said by the findings before them.

    The checks before them get only half of the time, so that a hung driver does not fail the trials on the CPU.
    """
    deadline = time.monotonic() + timeout_s
    findings = run_checks([Check("software"), Check("driver")], deadline - timeout_s / 2, child)
    found = {finding.name: finding for finding in findings}
    if gpu is not None and f"GPU {gpu}" not in found and not any(one.status == "problem" for one in findings):
        raise SettingsError(f"--gpu: there is no GPU {gpu}; leave it out to see what this machine has")
    trials, skipped = [], []
    for name, backend in _TRIALS.items():
        if not (lacking := _first_lacking(found, backend, gpu or 0)):
            trials.append(Check(name, backend, gpu or 0))
        elif name in _ON_ANY_MACHINE:
            trials.append(Check(name))
        else:
            skipped.append(Finding(name, "skipped", f"it needs a working {lacking}"))
    return findings + run_checks(trials, deadline, child) + skipped


def _first_lacking(found: Mapping[str, Finding], backend: BackendName, gpu: int) -> str | None:
    """CUDA and cuDNN are not asked for, since they may be found in ways that only a trial shows."""
    needed = ["driver", f"GPU {gpu}", "CuPy", *["TensorRT"] * (backend == "tensorrt")]
    return next((name for name in needed if name not in found or found[name].status != "ok"), None)


def run_checks(checks: Sequence[Check], deadline: float, child: Sequence[str] = _CHILD) -> list[Finding]:
    """All at once, since most of a check's time goes on loading libraries."""
    with ThreadPoolExecutor(len(checks)) as pool:
        return [one for found in pool.map(lambda check: _run(check, deadline, child), checks) for one in found]


def _run(check: Check, deadline: float, child: Sequence[str]) -> list[Finding]:
    with tempfile.TemporaryDirectory(prefix="freshrank-", ignore_cleanup_errors=True) as folder:
        results, printed = Path(folder, FINDINGS), Path(folder, "output")
        results.touch()
        lifetime_s = max(0, round(deadline - time.monotonic())) + _GRACE_S
        with printed.open("wb") as output:
            process = subprocess.Popen(
                [*child, msgspec.json.encode(check).decode(), folder, str(lifetime_s)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, "TMPDIR": folder},  # so that a crash leaves no files
            )
        trouble = _wait(process, deadline)
        findings = msgspec.json.Decoder(Finding).decode_lines(results.read_bytes().rpartition(b"\n")[0])
        if trouble:
            tail = printed.read_bytes()[-_OUTPUT_BYTES:].decode(errors="replace")
            findings.append(Finding(check.name, "problem", *trouble, tail))
        return findings


def _wait(process: "subprocess.Popen[bytes]", deadline: float) -> tuple[str, str] | None:
    """What went wrong, and what to do about it."""
    try:
        status = process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        process.kill()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver cannot be ended
            process.wait(1)
        return (
            "the check did not end in time",
            "raise --timeout; if that does not help, see whether `nvidia-smi` answers",
        )
    if not status:
        return None
    how = f"crashed: {signal.strsignal(-status)}" if status < 0 else f"ended with status {status}"
    return f"the check {how}", "`freshrank doctor --json` has what it printed; attach that to a bug report"
