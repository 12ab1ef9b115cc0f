"""What the command line says to somebody who has just installed it."""

import shutil

import onnx
import pytest
from typer.testing import CliRunner

import freshrank
from freshrank.cli import app
from tests.support.models import ranker, save


def test_the_version_is_printed_without_a_command():
    result = CliRunner().invoke(app, ["--version"])
    version, transport = result.output.splitlines()
    assert (result.exit_code, version) == (0, f"freshrank {freshrank.__version__}")
    assert transport.startswith(("gRPC transport: native (", "gRPC transport: grpcio ("))


def test_an_export_copied_without_its_weights_names_the_file_to_bring(tmp_path):
    export, copied = tmp_path / "split.onnx", tmp_path / "copied"
    whole = onnx.load(save(ranker(), tmp_path / "whole.onnx"))
    onnx.save(whole, export, save_as_external_data=True, location="weights.bin")
    copied.mkdir()
    shutil.copy(export, copied)
    publisher = freshrank.Publisher(tmp_path / "ctr")
    with pytest.raises(freshrank.FreshrankError, match=r'keeps its weights in "weights\.bin", which is missing'):
        publisher.publish(copied / export.name)
    shutil.copy(tmp_path / "weights.bin", copied)
    assert publisher.publish(copied / export.name) == 1
