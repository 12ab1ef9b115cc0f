"""From rows to files and back to requests, with no server."""

import resource
import threading
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from freshrank.checkpoints.storage.local import LocalStore
from freshrank.checkpoints.storage.location import open_store
from freshrank.config.model import ModelSettings
from freshrank.loadgen.requests.rows import Grouping, load_requests
from freshrank.prediction_log import writer as writing
from freshrank.prediction_log.rows import LogSetup, Row
from freshrank.processor.loading.warmup_file import for_inputs, read_warmup
from freshrank.service.top_k import TopK
from session_group.errors import SettingsError
from session_group.plan import Port
from session_group.tensors import DTYPES, Tensor, datatype_of, encode, pack
from tests.api.calls import wait_until
from tests.api.models import every_type_inputs

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()
ITEMS = {"item": np.array([4, 5, 6])}
SCORES = {"score": np.array([[0.25], [0.75], [0.5]], np.float32)}


def ports(arrays):
    return tuple(Port(name, datatype_of(array), (-1,) * array.ndim) for name, array in arrays.items())


def setup_for(store, inputs=ITEMS, outputs=SCORES, **settings):
    declared = [ports(given) if isinstance(given, dict) else given for given in (inputs, outputs)]
    return LogSetup(store if hasattr(store, "create") else LocalStore(store), ModelSettings(**settings), *declared)


def row(setup, inputs=ITEMS, outputs=SCORES, request_id="r", at=NOON, top=None, features=(), size=1000):
    layout, data = pack(inputs)
    results = [Tensor(name, datatype_of(array), array.shape, encode(array)) for name, array in outputs.items()]
    return Row(setup, request_id, at, 7, features, "", False, layout.key, data, results, top, size)


def write(rows):
    writer = writing.Writer("ctr", 3600)
    writer.add(rows)
    writer.close()
    writer.join(60)
    return writer.status("")


def files_in(folder):
    return sorted(folder.rglob("*.parquet"))


def save(query, path):
    duckdb.sql(f"copy ({query}) to '{path}'")


def requests_in(path, inputs, label=None):
    return load_requests(path, inputs, label, Grouping())


def test_requests_of_every_type_and_shape_come_back_as_they_were_sent(tmp_path):
    random, pools, sent = np.random.default_rng(0), every_type_inputs(), []
    ranks = dict(zip(DTYPES, [1, 2, 3, 0] * 4, strict=False)) | {"BYTES": 2}
    for _ in range(200):
        shapes = {name: [*random.integers(1, 4, 3), random.integers(0, 4)][4 - rank :] for name, rank in ranks.items()}
        arrays = {name: np.asarray(random.choice(pools[name].ravel(), shapes[name])) for name in DTYPES}
        sent.append(dict(reversed(arrays.items())) if random.random() < 0.3 else arrays)
    setup = setup_for(tmp_path, sent[0])
    assert write([row(setup, inputs, request_id=str(n)) for n, inputs in enumerate(sent)]).written_files == 1

    order = parquet.read_table(tmp_path)["request_id"].to_pylist()
    read, _, _ = requests_in(tmp_path, setup.inputs)
    assert sorted(map(int, order)) == list(range(200))
    for number, request in zip(order, read, strict=True):
        for name, array in sent[int(number)].items():
            assert request[name].shape == array.shape
            assert encode(request[name].astype(array.dtype)) == encode(array)
    assert len(pd.read_parquet(tmp_path)) == 200
    tensors = parquet.read_table(tmp_path, columns=list(DTYPES))
    assert duckdb.read_parquet(f"{tmp_path}/*/*.parquet").select(*DTYPES).fetchall() == [
        tuple(logged.values()) for logged in tensors.to_pylist()
    ]


def test_pyarrow_pandas_and_duckdb_read_what_the_caller_was_told(tmp_path):
    both = SCORES | {"label_text": np.array(["a", "b", "c"])}
    setup = setup_for(tmp_path, outputs=both)
    rows = [row(setup, outputs=both, top=TopK(2), features=(("item", 3),)), row(setup, request_id="größe")]
    assert write(rows).written_files == 1
    common = {"time": datetime.fromtimestamp(NOON, UTC), "model": "ctr", "version": 7, "route": "", "shadow": False}
    common["top_k_scores"] = None
    assert parquet.read_table(tmp_path).to_pylist() == [
        common
        | {"request_id": "r", "feature_versions": [("item", 3)], "item": [4, 5, 6]}
        | {"score": [[0.75], [0.5]], "label_text": ["b", "c"], "top_k_positions": [1, 2]},
        common
        | {"request_id": "größe", "feature_versions": [], "item": [4, 5, 6]}
        | {"score": [[0.25], [0.75], [0.5]], "label_text": None, "top_k_positions": None},
    ]
    assert pd.read_parquet(tmp_path).explode("item")["item"].tolist() == [4, 5, 6] * 2
    query = f"select item[top_k_positions[1] + 1], feature_versions['item'] from '{tmp_path}/*/*.parquet'"
    assert duckdb.sql(query).fetchall() == [(5, 3), (None, None)]


def test_inputs_get_the_models_types_and_ranks_so_that_all_callers_share_a_file(tmp_path):
    setup = setup_for(tmp_path, (Port("item", "INT64", (-1, 1)), Port("price", "FP32", (-1,))))
    write(
        [
            row(setup, {"item": np.array([1, 2], np.int32), "price": np.array([[0.5], [1.5]])}),
            row(setup, {"price": np.array(2, np.int8), "item": np.array(3)}),
        ]
    )
    (file,) = files_in(tmp_path)
    table = parquet.read_table(file, columns=["item", "price"])
    assert table.to_pydict() == {"item": [[[1], [2]], [[3]]], "price": [[0.5, 1.5], [2]]}
    assert table["price"].type.value_type == pa.float32()


def test_taken_names_get_a_prefix_and_excluded_inputs_are_nowhere_in_the_file(tmp_path):
    inputs = {"time": np.array([1]), "x": np.array([2]), "user_email": np.array(["a-secret"])}
    setup = setup_for(tmp_path, inputs, {"x": np.array([3]), "model": np.array([4])}, prediction_log_exclude="user_*")
    write([row(setup, inputs, {"x": np.array([3]), "model": np.array([4])})])
    (file,) = files_in(tmp_path)
    (logged,) = parquet.read_table(file).to_pylist()
    assert list(logged.items())[7:-2] == [("input.time", [1]), ("x", [2]), ("output.x", [3]), ("output.model", [4])]
    assert b"secret" not in file.read_bytes()
    (request,), _, _ = requests_in(file, ())
    assert {name: array.tolist() for name, array in request.items()} == {"time": [1], "x": [2]}


def test_a_string_that_is_not_utf8_is_spelt_out(tmp_path):
    inputs = {"key": np.array([b"caf\xe9", b"tea"], object)}
    write([row(setup_for(tmp_path, inputs), inputs)])
    assert parquet.read_table(tmp_path)["key"].to_pylist() == [["caf\\xe9", "tea"]]


def test_a_new_hour_or_new_inputs_start_a_new_file_and_readers_take_what_fits(tmp_path):
    wider = ITEMS | {"price": np.array([1.0, 2.0, 3.0])}
    old, new = setup_for(tmp_path), setup_for(tmp_path, wider)
    write([row(old, at=NOON - 1), row(old), row(new, wider)])
    assert [file.parent.name for file in files_in(tmp_path)] == ["2026-03-01T11", "2026-03-01T12", "2026-03-01T12"]
    assert [len(requests_in(tmp_path, setup.inputs)[0]) for setup in (old, new)] == [3, 1]
    logged = read_warmup(str(tmp_path), None, None, True, 64).requests
    assert [list(for_inputs(logged, names)) for names in (ITEMS, wider)] == [[0, 1, 2], [2]]
    with pytest.raises(SettingsError, match='it has no column "brand"'):
        requests_in(tmp_path, [Port("brand", "INT64", (-1,))])


def test_a_log_that_gained_labels_in_another_tool_is_still_a_log(tmp_path):
    write([row(setup_for(tmp_path / "log"))])
    save(f"select *, [0, 1, 0] as label from '{tmp_path}/log/*/*.parquet'", tmp_path / "labelled.parquet")
    (request,), (labels,), _ = requests_in(tmp_path / "labelled.parquet", ports(ITEMS), "label")
    assert (request["item"].tolist(), labels.tolist()) == ([4, 5, 6], [False, True, False])

    save(f"select * replace (unnest(item) as item) from '{tmp_path}/labelled.parquet'", tmp_path / "flat.parquet")
    (request,), _, _ = requests_in(tmp_path / "flat.parquet", ports(ITEMS))
    assert request["item"].tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("item", "problem"), [("[[1], [2, 3]]", "lists of several lengths"), ("[1, null]", "a null within a request")]
)
def test_a_cell_that_is_no_tensor_is_refused(tmp_path, item, problem):
    duckdb.sql(
        f"copy (select 'r' request_id, 0 as time, 'm' model, 1 as version, {item} item) to '{tmp_path}/a.parquet'"
    )
    with pytest.raises(SettingsError, match=f'a.parquet: column "item" has {problem}'):
        requests_in(tmp_path, ports(ITEMS))


def test_a_folder_with_no_log_is_refused(tmp_path):
    with pytest.raises(SettingsError, match=r"holds no \.parquet file"):
        requests_in(tmp_path, ports(ITEMS))
    parquet.write_table(pa.table({"item": [1]}), tmp_path / "table.parquet")
    with pytest.raises(SettingsError, match=r"table\.parquet: it is not a prediction log"):
        requests_in(tmp_path, ports(ITEMS))


def test_a_failing_store_drops_and_counts_rows_until_it_is_back(tmp_path):
    (tmp_path / "log").write_text("in the way")
    setup, writer = setup_for(tmp_path / "log"), writing.Writer("ctr", 0.01)
    writer.add([row(setup), row(setup)])
    wait_until(lambda: writer.status("").dropped_rows["store"] == 2)
    assert "File exists" in writer.status("").problem
    (tmp_path / "log").unlink()
    writer.add([row(setup)])
    writer.close()
    writer.join(60)
    status = writer.status("")
    assert (status.written_rows, status.pending_rows, status.problem) == (1, 0, "")


def test_while_the_store_hangs_the_queue_stays_within_its_limit(tmp_path, monkeypatch):
    entered, released = threading.Event(), threading.Event()

    class Hanging(LocalStore):
        def put_file(self, name, source):
            entered.set()
            released.wait(60)
            super().put_file(name, source)

    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 1)
    quarter, writer = row(setup_for(Hanging(tmp_path)), size=writing.MAX_QUEUED_BYTES // 4), writing.Writer("ctr", 3600)
    writer.add([quarter])
    assert entered.wait(60)  # a full file does not wait for the interval
    writer.add([quarter] * 10)
    assert (writer.status("").pending_rows, writer.status("").dropped_rows["queue_full"]) == (5, 6)
    assert files_in(tmp_path) == []
    released.set()
    writer.close()
    writer.join(60)
    assert parquet.read_table(tmp_path).num_rows == len(files_in(tmp_path)) == 5


def test_a_disk_that_fills_within_a_file_loses_that_file_alone_and_leaves_nothing_behind(tmp_path):
    """A limit on the size of files stands in for the disk's."""
    large = {"item": np.random.default_rng(0).integers(0, 2**62, 2**17)}
    setup, limits = setup_for(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 * 2**19, limits[1]))
    try:
        status = write([row(setup, large, size=writing.MAX_QUEUED_BYTES // 4)] * 4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status.dropped_rows["store"], status.written_rows) == (3, 1)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == files_in(tmp_path)
    assert parquet.read_table(tmp_path)["item"].to_pylist() == [large["item"].tolist()]


@pytest.mark.full
def test_two_replicas_write_to_one_bucket_and_it_is_read_from_there(s3_url):
    for _ in range(2):
        assert write([row(setup_for(open_store(s3_url).child("ctr")))]).written_rows == 1
    assert len(read_warmup(f"{s3_url}/ctr", None, None, True, 64).requests) == 2
    assert len(requests_in(Path(s3_url), ports(ITEMS))[0]) == 2
