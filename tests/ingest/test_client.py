import subprocess
import sys

import pytest

from freshrank import KafkaProducer
from freshrank.ingest.client import read_properties
from session_group.errors import SettingsError


def test_properties_are_read_as_editors_save_them(tmp_path):
    (path := tmp_path / "client").write_text("# a note\r\n\r\na.b = c=d#e \r\nf=\r\n", encoding="utf-8-sig")
    assert read_properties(path) == {"a.b": "c=d#e", "f": ""}


@pytest.mark.parametrize("line", ["sasl.password hunter2", "sasl.password: hunter2=="])
def test_a_malformed_line_is_named_by_its_number_alone(tmp_path, line):
    (path := tmp_path / "client").write_text(f"a=b\n{line}\n")
    with pytest.raises(SettingsError, match=r"line 2 of \S+ is not NAME=VALUE$"):
        read_properties(path)


def test_without_the_extra_the_package_imports_and_the_command_says_what_to_install(tmp_path):
    script = "import sys; sys.modules['confluent_kafka'] = None; from freshrank import KafkaProducer; "
    script += "from freshrank.cli import main; main()"
    command = [sys.executable, "-c", script, "ingest", tmp_path, "--brokers=127.0.0.1:1", "--topic=t"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "pip install 'freshrank[kafka]'" in done.stderr


def test_a_broker_with_a_scheme_is_refused():
    with pytest.raises(SettingsError, match="with no scheme"):
        KafkaProducer("kafka://127.0.0.1:9", "updates")
