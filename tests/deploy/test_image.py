import ast
import json
import os
import sys
from pathlib import Path

import pytest

from tests.deploy.image import copied_sources, instructions
from tests.deploy.tools import DEPLOY, ROOT, attempt, run, tool

MODERN = "flags\t\t: fpu sse2 fma movbe xsave avx f16c abm bmi1 avx2 bmi2\n"


def test_the_build_context_is_what_the_dockerfile_copies():
    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert patterns[0] == "*"
    assert {line[1:] for line in patterns if line.startswith("!")} == set(copied_sources())


def test_the_build_compiles_the_kernels_of_every_module():
    def imports_kernel(path):
        imports = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        return any(
            node.module == "session_group.native" and "kernel" in [a.name for a in node.names] for node in imports
        )

    packages = ROOT / "session_group", ROOT / "server/freshrank"
    sources = [path.relative_to(top.parent) for top in packages for path in top.rglob("*.py") if imports_kernel(path)]
    wanted = {".".join(path.with_suffix("").parts) for path in sources}
    assert "session_group.backends.cuda.fill" in wanted
    script = "import runpy, sys; runpy.run_path(sys.argv[1]); print(*sys.modules)"
    assert wanted <= set(run(sys.executable, "-c", script, DEPLOY / "image/compile_kernels.py").split())


def test_the_image_has_a_numeric_user_that_is_not_root():
    assert int(dict(instructions(""))["USER"].partition(":")[0]) > 0


@pytest.mark.parametrize(
    ("cpuinfo", "given", "target"),
    [
        (MODERN, {}, "x86-64-v3"),
        (MODERN.replace(" avx2", ""), {}, "unset"),
        ("Features\t: fp asimd\n", {}, "unset"),
        (MODERN, {"NUMBA_CPU_NAME": "znver4"}, "znver4"),
    ],
    ids=["modern", "old", "arm", "chosen"],
)
def test_the_shared_kernel_target_is_used_only_where_it_can_run(tmp_path, cpuinfo, given, target):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    script = '. "$1"; choose_kernel_target cpuinfo; printenv NUMBA_CPU_NAME || echo unset'
    command = ["sh", "-euc", script, "sh", DEPLOY / "image/kernel-target.sh"]
    assert run(*command, cwd=tmp_path, env={"PATH": os.defpath, **given}).strip() == target


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]], ids=["cpu", "gpu"])
def test_compose_mounts_files_that_exist_and_publishes_only_on_loopback(tmp_path, files):
    command = [tool("docker-compose"), *(f"--file={DEPLOY / 'compose' / name}" for name in files), "config"]
    assert "set MODELS" in attempt(*command, env={"HOME": str(tmp_path)}).stderr
    config = run(*command, "--format=json", env={"HOME": str(tmp_path), "MODELS": str(tmp_path)})
    services = json.loads(config)["services"]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    mounts = [volume for service in services.values() for volume in service["volumes"] if volume["type"] == "bind"]
    assert mounts
    assert all(Path(mount["source"]).exists() and mount["read_only"] for mount in mounts)
    build = services["freshrank"]["build"]
    assert Path(build["context"], build["dockerfile"]) == DEPLOY / "Dockerfile"


def test_compose_runs_sync_and_ingest_on_the_servers_repository(tmp_path):
    files = (f"--file={DEPLOY / 'compose' / f'compose{part}.yaml'}" for part in ("", ".remote", ".kafka"))
    variables = {"HOME": str(tmp_path), "MODELS": str(tmp_path), "MODEL": "ctr", "FRESHRANK_REMOTE_PASSWORD": "secret"}
    variables |= {"REMOTE_STORE": "redis://valkey", "KAFKA_BROKERS": "kafka:9092", "KAFKA_TOPIC": "updates"}
    services = json.loads(run(tool("docker-compose"), *files, "config", "--format=json", env=variables))["services"]
    server, sync, ingest = (services[name] for name in ("freshrank", "sync", "ingest"))
    assert server["command"] == ["serve", "/models", "--set=remote_store=redis://valkey"]
    assert sync["command"] == ["sync", "/models/ctr", "--to=redis://valkey", "--follow"]
    assert ingest["command"][:4] == ["ingest", "/models/ctr", "--brokers=kafka:9092", "--topic=updates"]
    assert server["environment"] == sync["environment"] == {"FRESHRANK_REMOTE_PASSWORD": "secret"}
    for writer in (sync, ingest):
        mounts = {mount["target"]: mount for mount in writer["volumes"]}
        assert (mounts["/models"]["source"], mounts["/models"].get("read_only")) == (str(tmp_path), None)
    assert Path(mounts["/secrets/kafka"]["source"], "client.properties").is_file()
