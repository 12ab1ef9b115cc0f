"""Each language's own checks, its generated code and its example."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.clients import vectors
from tests.clients.toolchains import CLIENTS, GO, JAVA, MAVEN, need, run
from tests.support.models import save

pytestmark = pytest.mark.timeout(900)  # a first build downloads its libraries

RANKED = "".join(f"item {item} scores {score} in version 1\n" for item, score in [(0, 8.5), (3, 5.0), (1, 3.5)])


@pytest.fixture(scope="session")
def example_server(start, tmp_path_factory):
    model = save(vectors.ranker(), tmp_path_factory.mktemp("example") / "ranker.onnx")
    with start(model, "--drain-delay-s=0") as server:
        yield server


@pytest.mark.full
def test_the_generated_go_code_is_current():
    need("go")
    pytest.importorskip("grpc_tools")
    run(sys.executable, "generate.py", "--check", cwd=GO)


@pytest.mark.full
def test_a_changed_contract_makes_the_go_code_stale(tmp_path):
    need("go")
    pytest.importorskip("grpc_tools")
    module = shutil.copytree(GO, tmp_path / "clients/go")
    contract = shutil.copytree(CLIENTS.parent / "proto", tmp_path / "proto") / "inference.proto"
    contract.write_text(contract.read_text() + "message Added {}\n")
    done = subprocess.run([sys.executable, module / "generate.py", "--check"], capture_output=True, check=False)
    assert done.returncode == 1
    assert b"is stale" in done.stderr


@pytest.mark.full
def test_go_is_formatted_and_passes_its_own_tests():
    need("go", "gofmt")
    assert run("gofmt", "-l", ".", cwd=GO) == ""
    run("go", "vet", "./...", cwd=GO)
    assert run("go", "test", ".", cwd=GO).startswith("ok")


@pytest.mark.full
def test_java_passes_its_own_tests(java):
    assert re.search(r"Tests run: [1-9]\d*, Failures: 0, Errors: 0", run(*MAVEN, "surefire:test", cwd=JAVA))


def test_no_java_class_is_in_the_package_of_tritons_generated_code(java):
    assert [path.name for path in (JAVA / "target/classes").iterdir()] == ["freshrank"]


@pytest.mark.full
def test_the_go_example_runs_from_another_module_set_up_as_the_readme_says(go_driver, example_server, tmp_path):
    for source in (GO / "example/main.go", GO / "go.sum"):
        shutil.copy(source, tmp_path)
    run("go", "mod", "init", "shop", cwd=tmp_path)
    setup = re.search(r"```sh\n(.*?)```", (GO / "README.md").read_text(), re.DOTALL)[1]
    run("sh", "-ec", f'CHECKOUT="$0"\n{setup}', CLIENTS.parent, cwd=tmp_path)
    assert run("go", "run", ".", example_server.grpc, cwd=tmp_path) == RANKED


def test_the_java_example_runs(java, example_server):
    assert run(*java, "example/RankItems.java", example_server.grpc, cwd=JAVA) == RANKED


@pytest.mark.parametrize(("language", "example"), [("go", "example/main.go"), ("java", "example/RankItems.java")])
def test_the_readme_quotes_the_example(language, example):
    quoted = re.search(rf"```{language}\n(.*?)```", (CLIENTS / language / "README.md").read_text(), re.DOTALL)[1]
    lines = {line.strip() for line in (CLIENTS / language / example).read_text().splitlines()}
    assert {line.strip() for line in quoted.splitlines()} <= lines
