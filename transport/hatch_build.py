"""Builds the native transport into the package, if cargo can. Without it the package still installs, and grpcio serves.

Hatchling runs this for every wheel, and `make` runs it as a program when the crate has changed. With
FRESHRANK_REQUIRE_NATIVE set, a build that fails is an error.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

CRATE = Path(__file__).resolve().parent
IN_PACKAGE = "freshrank/api/grpc/_native.abi3.so"
IN_SOURCE_TREE = CRATE.parent / "server" / IN_PACKAGE


def build() -> Path | None:
    """The library, in cargo's own folder."""
    target = Path(os.environ.get("CARGO_TARGET_DIR") or CRATE / "target").resolve()
    command = ["cargo", "build", "--quiet", "--release", "--features=python", f"--target-dir={target}"]
    print("Building Freshrank's native gRPC transport; the first time takes about a minute.", file=sys.stderr)
    try:
        subprocess.run(command, cwd=CRATE, check=True, env=os.environ | {"PYO3_NO_PYTHON": "1"})
        return (target / "release/libfreshrank_transport.so").resolve(strict=True)
    except (OSError, subprocess.CalledProcessError) as error:
        if os.environ.get("FRESHRANK_REQUIRE_NATIVE"):
            raise
        print(f"The native transport was not built, so grpcio will serve gRPC: {error}", file=sys.stderr)
        return None


def build_in_source_tree() -> None:
    library = build()
    IN_SOURCE_TREE.unlink(missing_ok=True)  # an old one would not match the source, and a running server has it mapped
    if library is not None:
        shutil.copy(library, IN_SOURCE_TREE)


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface  # only a wheel's builder has it

    class NativeTransportHook(BuildHookInterface[Any]):
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            if version == "editable":
                build_in_source_tree()
            elif (library := build()) is not None:
                platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
                build_data["force_include"][str(library)] = IN_PACKAGE

    return NativeTransportHook


if __name__ == "__main__":
    build_in_source_tree()
