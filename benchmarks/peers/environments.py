"""Each peer's own virtual environment, made with pip on first use and kept under `.tools/peers`."""

import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import harness
from benchmarks.peers.processes import PeerError
from session_group.backends import runtime

ROOT = Path(__file__).resolve().parents[2] / ".tools" / "peers"
_INSTALL_TIMEOUT_S = 1800
_RUNTIME = f"onnxruntime=={runtime.VERSION}"  # every peer gets the version that Freshrank runs on
PINS = {
    "onnxruntime": (_RUNTIME, "numpy==2.4.6"),
    "triton": (_RUNTIME, "nvidia-pytriton==0.7.0", "numpy==1.26.4"),
    "mlserver": (
        _RUNTIME,
        "mlserver==1.7.1",
        "uvloop==0.21.0",  # it does not start with a later one
        "opentelemetry-instrumentation-fastapi==0.55b1",  # pip finds no matching pair of these by itself
        "opentelemetry-instrumentation-grpc==0.55b1",
    ),
}


def environment(name: str) -> Path:
    """Made again if the pins or Python have changed, or an earlier install was cut short."""
    folder, wanted = ROOT / name, "\n".join([sys.version, *PINS[name]])
    stamp = folder / "installed.txt"
    if stamp.exists() and stamp.read_text() == wanted:
        return folder
    harness.progress(f"installing {' '.join(PINS[name])} in {folder}")
    pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    for command in ([sys.executable, "-m", "venv", "--clear", str(folder)], [*pip, *PINS[name]]):
        done = subprocess.run(command, capture_output=True, text=True, timeout=_INSTALL_TIMEOUT_S)
        if done.returncode:
            raise PeerError(f"it could not be installed:\n{(done.stdout + done.stderr)[-2000:]}")
    stamp.write_text(wanted)
    return folder


def install(peers: Sequence[str]) -> dict[str, str]:
    """Makes the environments side by side, and says why each one that failed did."""
    with ThreadPoolExecutor() as pool:
        jobs = {peer: pool.submit(environment, peer) for peer in peers if peer in PINS}
    return {peer: str(error) for peer, job in jobs.items() if (error := job.exception())}
