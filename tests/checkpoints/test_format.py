import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.checkpoints.errors import CheckpointError
from freshrank.checkpoints.format import container
from freshrank.checkpoints.format.commit import decode_commit, encode_delta
from freshrank.checkpoints.reading.history import read_history
from session_group.delta import Delta, Keys, Rows
from tests.checkpoints.models import opened, state

FIXTURE = Path(__file__).resolve().parents[1] / "fixtures" / "format1"
DELTA = Delta(
    {"a/b:0": Rows(np.array([3, 1]), np.arange(6, dtype=np.float16).reshape(2, 3), 4)},
    {"scalar": np.array(2.5, np.float32), "mask": np.array([True, False])},
    {
        "text": Keys(np.array(["é", "", "a\0"], object), np.arange(3), np.array([], object)),
        "number": Keys(np.array([-(2**63)]), np.array([0]), np.array([2**63 - 1])),
    },
)
HEADER, PARTS = encode_delta(5, 2, "0" * 32, 1.5, DELTA)
DATA = b"".join(PARTS)
quick = settings(max_examples=300, derandomize=True, database=None, deadline=None)


def test_a_commit_gives_back_what_was_put_in():
    commit = decode_commit(DATA, 5, "file")
    assert (commit.kind, commit.parent, commit.parent_id, commit.time) == ("delta", 2, "0" * 32, 1.5)
    np.testing.assert_equal(msgspec.to_builtins(commit.delta, enc_hook=repr), msgspec.to_builtins(DELTA, enc_hook=repr))


def test_the_safetensors_library_reads_a_commit():
    np.testing.assert_array_equal(safetensors.numpy.load(DATA)["rows/a/b:0"], DELTA.rows["a/b:0"].values)
    assert safetensors.numpy.load(b"".join(encode_delta(5, 2, "0" * 32, 1.5, Delta())[1])) == {}


def test_a_content_id_depends_on_the_parent_and_the_change_only():
    def content_id(parent_id, delta):
        return encode_delta(9, 8, parent_id, 7.0, delta)[0].content_id

    assert content_id("0" * 32, DELTA) == HEADER.content_id
    assert HEADER.content_id not in (content_id("1" * 32, DELTA), content_id("0" * 32, Delta(DELTA.rows)))
    assert content_id("1" * 32, Delta()) == "1" * 32


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(CheckpointError, match=r"format 2.*upgrade"):
        decode_commit(DATA.replace(b'_format":"1"', b'_format":"2"'), 5, "file")


def test_every_changed_byte_and_every_truncation_is_found():
    for position in range(len(DATA)):
        for damaged in (DATA[:position], DATA[:position] + bytes([DATA[position] ^ 1]) + DATA[position + 1 :]):
            with pytest.raises(CheckpointError):
                decode_commit(damaged, 5, "file")


@quick
@given(st.integers(0, len(DATA)), st.integers(0, 40), st.binary(max_size=40))
def test_any_splice_is_found(start, length, inserted):
    if (damaged := DATA[:start] + inserted + DATA[start + length :]) != DATA:
        with pytest.raises(CheckpointError):
            decode_commit(damaged, 5, "file")


JSON = st.recursive(
    st.none() | st.integers(-2, 9) | st.integers() | st.sampled_from(["", "I64", "U8", "F32", "full", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a/b:0", "shape"]), inner),
    max_leaves=4,
)


@quick
@given(st.data())
def test_nonsense_under_sound_checksums_raises_nothing_else(data):
    entries = json.loads(DATA[8 : len(PARTS[0])])
    metadata, fields = entries.pop("__metadata__"), msgspec.to_builtins(HEADER)
    target = data.draw(st.sampled_from([fields, entries, *entries.values()]))
    name = data.draw(st.sampled_from(sorted(target)))
    if target is entries and data.draw(st.booleans()):
        other = data.draw(st.sampled_from([*entries, "weights/x", "added/x", "removed_text/number"]))
        entries = {{name: other, other: name}.get(key, key): value for key, value in entries.items()}
    else:
        target[name] = data.draw(JSON)
    payload = container.Payload(msgspec.json.encode(entries), PARTS[1:], metadata["payload_checksum"])
    try:
        commit = decode_commit(b"".join(container.seal(fields, payload)), 5, "file")
    except CheckpointError:
        return
    assert commit.version == 5


def test_a_repository_in_format_1_still_opens():
    expected = json.loads((FIXTURE / "expected.json").read_text(encoding="utf-8"))
    history = read_history(opened(FIXTURE / "ctr"))
    assert [(entry.version, entry.kind, entry.snapshot) for entry in history] == [
        (each["version"], each["kind"], each["snapshot"]) for each in expected
    ]
    for each in expected:
        weights, keys = state(FIXTURE / "ctr", each["version"])
        assert {name: values.tolist() for name, values in weights.items()} == each["weights"]
        assert {name: list(map(list, rows.items())) for name, rows in keys.items()} == each["keys"]


def test_deltas_still_get_the_tensor_bytes_and_content_ids_of_format_1():
    stored = [(int(path.stem), path.read_bytes()) for path in (FIXTURE / "ctr").glob("*.safetensors")]
    deltas = [(c, data) for n, data in stored if (c := decode_commit(data, n, "file")).kind == "delta"]
    assert any(commit.delta.rows and commit.delta.keys for commit, _ in deltas)
    for commit, data in deltas:
        header, parts = encode_delta(commit.version, commit.parent, commit.parent_id, commit.time, commit.delta)
        assert header.content_id == commit.content_id
        assert b"".join(parts[1:]) == data[8 + int.from_bytes(data[:8], "little") :]
