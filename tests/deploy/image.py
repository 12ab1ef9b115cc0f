"""Follows the Dockerfile with no container engine: its files go to a clean folder, and its steps run there."""

import json
import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.deploy.tools import DEPLOY, ROOT, run, tool

PREFIX = "/opt/freshrank"
_NOT_IN_AN_IMAGE = ("PYTHON", "NUMBA_", "FRESHRANK_")


def instructions(*stages):
    """Each (instruction, rest of the line) of the stages, which go by name; the last one has none."""
    stage = None
    for line in (DEPLOY / "Dockerfile").read_text().splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            stage = rest.partition(" AS ")[2]
        elif word.isupper() and stage in stages:
            yield word, rest


def copied_sources():
    copies = [rest for word, rest in instructions("transport", "build") if word == "COPY" and "--from" not in rest]
    return [source for rest in copies for source in rest.split()[:-1]]


@dataclass(frozen=True)
class Image:
    prefix: Path
    environment: dict
    entrypoint: list
    command: list
    healthcheck: list


def run_stage(name, folder, prefix, path):
    """In a folder of its name, which stands for /src."""
    source, ignored = folder / name, shutil.ignore_patterns("__pycache__", "*.so", "fuzz", "target")
    source.mkdir()
    # The rest of the environment is kept, since it may say where packages come from.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_IN_AN_IMAGE)}
    environment |= {"PATH": f"{path}:{os.defpath}", "VARIANT": "cpu"}
    for word, rest in instructions(name):
        if word == "COPY":
            *names, target = rest.split()
            if names[0].startswith("--from="):
                names = [folder / names[0].removeprefix("--from=") / names[1].removeprefix("/src/")]
            for copied in names:
                if (ROOT / copied).is_dir():
                    shutil.copytree(ROOT / copied, source / target, ignore=ignored)
                else:
                    shutil.copy(ROOT / copied, source / target)
        elif word == "RUN":
            run("sh", "-c", rest.replace(PREFIX, str(prefix)), cwd=source, env=environment)


def build_cpu_image(folder):
    """The cargo and the Python of the tests stand for those of the base images."""
    prefix = folder / "freshrank"
    run_stage("transport", folder, prefix, Path(tool("cargo")).parent)
    run_stage("build", folder, prefix, Path(sys.executable).parent)
    for stage in ("transport", "build"):
        shutil.rmtree(folder / stage)

    final = list(instructions("cpu", ""))
    variables = dict(pair.split("=", 1) for word, rest in final if word == "ENV" for pair in shlex.split(rest))
    variables["PATH"] = variables["PATH"].replace(PREFIX, str(prefix)).replace("$PATH", os.defpath)
    commands = [
        json.loads(rest[rest.index("[") :]) for rest in map(dict(final).get, ("ENTRYPOINT", "CMD", "HEALTHCHECK"))
    ]
    return Image(prefix, variables, *commands)
