"""Compiles the .proto files beside this one, and those in tensorflow/, into the descriptor sets that Python loads.

Run `python proto/generate.py` after changing one of them, and commit the result. It needs grpcio-tools.
`python proto/generate.py TARGET [SUBFOLDER]` writes one set somewhere else.
"""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
DESCRIPTORS = FOLDER.parent / "clients/python/freshrank_client/_descriptors.binpb"
TENSORFLOW_DESCRIPTORS = FOLDER.parent / "server/freshrank/api/tensorflow/serving.binpb"


def generate(target: Path, subfolder: str = "") -> None:
    sources = sorted(str(path.relative_to(FOLDER)) for path in (FOLDER / subfolder).glob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={target}", *sources]
    subprocess.run(command, cwd=FOLDER, check=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        generate(Path(sys.argv[1]).resolve(), *sys.argv[2:])
    else:
        generate(DESCRIPTORS)
        generate(TENSORFLOW_DESCRIPTORS, "tensorflow")
