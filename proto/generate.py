"""Compiles the .proto files beside this one into the descriptor set that the Python packages load.

Run `python proto/generate.py` after changing one of them, and commit the result. It needs grpcio-tools.
"""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
DESCRIPTORS = FOLDER.parent / "clients/python/freshrank_client/_descriptors.binpb"


def generate(target: Path) -> None:
    sources = sorted(path.name for path in FOLDER.glob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={target}", *sources]
    subprocess.run(command, cwd=FOLDER, check=True)


if __name__ == "__main__":
    generate(Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else DESCRIPTORS)
