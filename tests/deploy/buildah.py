"""Builds the Dockerfile with buildah, which needs no engine. Debootstrap makes the base images, so none is pulled."""

import os
import shutil

import pytest

from tests.deploy.tools import DEPLOY, ROOT, run, tool

IMAGE = "localhost/freshrank"
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def buildah(folder):
    """The command, with its images and containers in `folder`."""
    return [tool("buildah"), "--storage-driver=vfs", f"--root={folder}/storage", f"--runroot={folder}/run"]


def build_cpu_image(folder):
    if os.geteuid() != 0:
        pytest.skip("debootstrap and buildah's chroot isolation need root")
    command, debootstrap = buildah(folder), tool("debootstrap")
    toolchain = run(tool("rustc"), "--print=sysroot").strip()
    if toolchain == "/usr":
        pytest.skip("the Rust stage borrows a toolchain that rustup installed")

    root = folder / "debian"
    run(debootstrap, "--variant=minbase", "--include=ca-certificates,python3-venv", "bookworm", root)
    _commit(command, root, "localhost/base")
    run("chroot", root, "sh", "-c", "apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev")
    _commit(command, root, "localhost/rust", f"--env=PATH=/mnt/bin:{os.defpath}")
    shutil.rmtree(root)

    # Mounted, so that they stay out of the image. This machine may trust more certificates than Debian does.
    mounts = [f"--volume={toolchain}:/mnt:ro", f"--volume={_CERTIFICATES}:{_CERTIFICATES}:ro"]
    bases = ["--build-arg=BASE=localhost/base", "--build-arg=RUST=localhost/rust", "--pull-never"]
    # Only Docker's format keeps a HEALTHCHECK.
    output = ["--format=docker", f"--tag={IMAGE}"]
    run(*command, "build", "--isolation=chroot", *mounts, *bases, *output, f"--file={DEPLOY / 'Dockerfile'}", ROOT)


def _commit(command, root, name, *settings):
    run("chroot", root, "sh", "-c", "apt-get clean && rm -rf /var/lib/apt/lists/*")
    container = run(*command, "from", "scratch").strip()
    run(*command, "copy", container, root, "/")
    run(*command, "config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", *settings, container)
    run(*command, "commit", "--rm", container, name)
