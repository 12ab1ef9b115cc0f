"""Follows the Dockerfile with no container engine: its files go to a clean folder, and its steps run there."""

import json
import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.deploy.tools import DEPLOY, ROOT, run

PREFIX = "/opt/freshrank"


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
    return [source for word, rest in instructions("build") if word == "COPY" for source in rest.split()[:-1]]


@dataclass(frozen=True)
class Image:
    prefix: Path
    environment: dict
    entrypoint: list
    command: list
    healthcheck: list


def build_cpu_image(folder):
    source, prefix = folder / "src", folder / "freshrank"
    source.mkdir()
    # The Python of the tests stands for the base image's. The rest is kept, since it may say where packages come from.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "NUMBA_"))}
    environment |= {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "VARIANT": "cpu"}
    for word, rest in instructions("build"):
        if word == "COPY":
            *names, target = rest.split()
            for name in names:
                if (ROOT / name).is_dir():
                    shutil.copytree(ROOT / name, source / target, ignore=shutil.ignore_patterns("__pycache__"))
                else:
                    shutil.copy(ROOT / name, source / target)
        elif word == "RUN":
            run("sh", "-c", rest.replace(PREFIX, str(prefix)), cwd=source, env=environment)
    shutil.rmtree(source)

    final = list(instructions("cpu", ""))
    variables = dict(pair.split("=", 1) for word, rest in final if word == "ENV" for pair in shlex.split(rest))
    variables["PATH"] = variables["PATH"].replace(PREFIX, str(prefix)).replace("$PATH", os.defpath)
    commands = [
        json.loads(rest[rest.index("[") :]) for rest in map(dict(final).get, ("ENTRYPOINT", "CMD", "HEALTHCHECK"))
    ]
    return Image(prefix, variables, *commands)
