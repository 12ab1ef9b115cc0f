"""Generates the Go messages in internal/wire from proto/inference.proto.

Run `python clients/go/generate.py` after changing that file, and commit the result. With `--check` it changes
nothing, and fails if the committed code is stale. It needs Go and grpcio-tools.

Go's protobuf runtime has one registry for the whole program, and panics at start when a name is registered twice.
Triton's generated code registers the same names as our contract, so the messages are generated under another
package. That name never travels: only the service's does, and the client spells it out.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

MODULE = Path(__file__).resolve().parent
CONTRACT = MODULE.parents[1] / "proto/inference.proto"
GENERATED = MODULE / "internal/wire/inference.pb.go"
_PRIVATE_PACKAGE = 'package freshrank.wire;\noption go_package = "freshrank.invalid/freshrank/internal/wire";'


def generate() -> str:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "freshrank/inference.proto")
        source.parent.mkdir()
        source.write_text(CONTRACT.read_text("utf-8").replace("package inference;", _PRIVATE_PACKAGE), "utf-8")
        plugin = Path(folder, "protoc-gen-go.exe" if os.name == "nt" else "protoc-gen-go")
        build = ["go", "build", "-o", str(plugin), "google.golang.org/protobuf/cmd/protoc-gen-go"]
        subprocess.run(build, cwd=MODULE, check=True)
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--plugin=protoc-gen-go={plugin}"]
        subprocess.run(
            [*protoc, "--go_out=paths=source_relative:.", "freshrank/inference.proto"], cwd=folder, check=True
        )
        code = source.with_suffix(".pb.go").read_text("utf-8")
    # protoc's own version is named in a comment, and would make the code stale on every upgrade of grpcio-tools.
    return re.sub(r"(?m)^// \tprotoc +v.*\n", "", code)


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        if GENERATED.read_text("utf-8") != generate():
            sys.exit(f"{GENERATED} is stale; run `python clients/go/generate.py` and commit the result")
    elif sys.argv[1:]:
        sys.exit("usage: generate.py [--check]")
    else:
        GENERATED.write_text(generate(), "utf-8", newline="\n")
