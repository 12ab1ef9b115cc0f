"""Builds the Go and Java clients, or skips the test where a toolchain is missing."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

CLIENTS = Path(__file__).resolve().parents[2] / "clients"
GO, JAVA = CLIENTS / "go", CLIENTS / "java"
MAVEN = ("mvn", "--batch-mode", "--no-transfer-progress")
# Short-lived JVMs start sooner without the optimising compiler.
QUICK_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")


def need(*programs):
    if missing := [program for program in programs if shutil.which(program) is None]:
        pytest.skip(f"not on PATH: {', '.join(missing)}")


def run(*command, cwd):
    environment = {"MAVEN_OPTS": " ".join(QUICK_JVM), **os.environ}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def build_go_driver(folder):
    need("go")
    run("go", "build", "-o", folder / "driver", "./internal/driver", cwd=GO)
    return folder / "driver"


def build_java():
    """The command that starts a JVM with the client and its driver on the class path."""
    need("java", "javac", "mvn")
    libraries = JAVA / "target/classpath.txt"
    run(*MAVEN, "test-compile", "dependency:build-classpath", f"-Dmdep.outputFile={libraries}", cwd=JAVA)
    path = [str(JAVA / "target/classes"), str(JAVA / "target/test-classes"), libraries.read_text()]
    return ["java", *QUICK_JVM, "-cp", os.pathsep.join(path)]
