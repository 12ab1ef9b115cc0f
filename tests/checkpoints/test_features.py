"""Publishing features from Python and from files."""

import gzip
import json

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet
from typer.testing import CliRunner

from freshrank import ConflictError, FeaturePublisher
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.reading.repository import ModelFolder
from freshrank.checkpoints.storage.location import open_store
from freshrank.cli import app
from freshrank.files import batches, text
from session_group.errors import DeltaError, ModelError, SettingsError
from tests.support.catalogues import catalogue_ranker
from tests.support.models import save

ROWS = [
    {"item_id": 7, "genre": 1, "tags": [1, 2], "price": 1.5, "vector": [0.5, 1], "title": "Amélie"},
    {"item_id": 9, "genre": 2, "tags": [3], "price": 1200.25, "vector": [2, 3], "title": ""},
]
STORED = {
    7: {"genre": 1, "tags": [1, 2, 0], "price": 1.5, "vector": [0.5, 1], "title": "Amélie".encode()},
    9: {"genre": 2, "tags": [3, 0, 0], "price": 1200.25, "vector": [2, 3], "title": b""},
}
CSV = 'item_id,genre,tags,price,vector,title\n7,1,1|2,1.5,"[0.5, 1]",Amélie\n9,2,3,1200.25,"[2, 3]",\n'
SHEET = "Stock\r\n\r\nItem ID;Genre;tags;Price;vector_0;vector_1;title\r\n"
SHEET += "7;1;1 2;1,5;0,5;1;Amélie\r\n9;2;3;1.200,25;2;3;\r\n"
FILES = {
    "csv": CSV.encode(),
    "gzip": gzip.compress(CSV.encode()),
    "marked": CSV.encode("utf-8-sig"),
    "sheet": SHEET.encode("cp1252"),
    "utf16": SHEET.encode("utf-16"),
    "lines": "\n".join(map(json.dumps, ROWS)).encode(),
    "list": json.dumps([ROWS[0] | {"item_id": "7"}, ROWS[1] | {"title": None}], indent=1).encode(),
}


def stored(folder, key="item_id"):
    """The newest version, by key and column."""
    versions = ModelFolder(open_store(folder / "features" / key))
    with versions.replay(listing := versions.list(), listing.versions[-1]) as replay:
        book, columns = replay.schema.books[key], {}
        for column in replay.schema.features.columns:
            table = replay.rows(column.table, 0, replay.schema.size(book))
            columns[column.name] = table.view(column.dtype).reshape(len(table), *column.shape).tolist()
        del columns[key]
        rows = book.keyed_rows()
        return {one: {n: v[row] for n, v in columns.items()} for one, row in zip(book.keys_of(rows), rows, strict=True)}


@pytest.fixture
def folder(tmp_path):
    return save(catalogue_ranker(), tmp_path / "m" / "1" / "model.onnx").parents[1]


@pytest.fixture
def publish(folder, tmp_path):
    def run(content, *flags, to=folder):
        (path := tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        arguments = ["features", str(path), "--to", str(to), "--key", "item_id", *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return run


@pytest.mark.parametrize("kind", [*FILES, "parquet"])
@pytest.mark.parametrize("batch_rows", [1, 100])
def test_every_kind_of_file_gives_the_same_features(folder, publish, kind, batch_rows, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_ROWS", batch_rows)
    monkeypatch.setattr(text, "_SAMPLE_BYTES", 32 * batch_rows)
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), stream := pyarrow.BufferOutputStream())
    assert json.loads(publish(FILES.get(kind) or stream.getvalue().to_pybytes(), "--json").stdout)["version"] == 1
    assert stored(folder) == STORED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("item_id,genre\n7,1\n9,drama\n", 'line 3, column "genre": "drama" is not a number'),
        ("item_id,genre\n7,1.5\n", 'line 2, column "genre": "1.5" is not a whole number'),
        ("item_id,price\n7,1\n\n9,\n", 'line 4, column "price": the value is missing'),
        ("item_id,price\n7,nan\n", 'line 2, column "price": the value is missing'),
        ("item_id,price\n7,1\n9,2\n7,3\n", 'line 4, column "item_id": key 7 is given twice'),
        ("item_id,tags\n7,1\n9,1 2 3 4\n", 'line 3, column "tags": the column takes 3 values, not 4'),
        ("item_id,vector\n7,1 2\n9,1\n", 'line 3, column "vector": the column takes 2 values, not 1'),
        ("item_id,price\n7,1\n8,2\n", 'line 3, column "genre": key 8 is new'),
        ('{"item_id": 7, "price": 1}\n{"item_id": 9}\n', 'line 2, column "price": the value is missing'),
        ('{"item_id": 7, "price": 1}\n{"item_id": 9, "price": "low"}', 'line 2, column "price": "low" is not a number'),
        ('{"item_id": 7, "price": 1}\n{"item_id": 9,\n', "line 3 is not JSON"),
        ("id,price\n7,1\n", 'no column "item_id"'),
        ("item_id,prise\n7,1\n", 'column "prise" is new.*did you mean "price"'),
        ("item_id,price\n", "it has no rows"),
    ],
)
def test_a_bad_file_is_told_where_and_publishes_nothing(folder, publish, content, message):
    publish(CSV)
    with pytest.raises(DeltaError, match=message):
        publish(content)
    assert ModelFolder(open_store(folder / "features" / "item_id")).list().versions == [1]


def test_spare_columns_are_stored_or_left_out(folder, publish):
    result = publish(f"item_id,price,year,stock,story,\n7,1,1999,3,a,\n9,2,,0,{'b' * 300},\n")
    assert stored(folder) == {7: {"price": 1, "stock": 3}, 9: {"price": 2, "stock": 0}}
    assert 'line 3, column "year": the value is missing' in result.stderr
    assert "story" in result.stderr
    assert "comment" in publish("item_id,price,comment\n7,5,on offer\n").stderr
    assert stored(folder)[7] == {"price": 5, "stock": 3}


def test_without_a_model_types_are_told_from_the_cells(tmp_path, publish):
    publish('item_id,count,price,tags\n007,1,2,"[1, 2]"\n7,2,2.5,[]\n', to=tmp_path / "new")
    assert stored(tmp_path / "new") == {
        "007": {"count": 1, "price": 2, "tags": [1, 2]},
        "7": {"count": 2, "price": 2.5, "tags": [0, 0]},
    }
    with pytest.raises(DeltaError, match='line 4, column "price": "free" is not a number'):
        publish("item_id,price\n1,2\n2,3\n3,free\n", to=tmp_path / "other")


def test_codes_with_underscores_stay_strings(tmp_path, publish):
    publish("item_id,shelf\n1_23,4_5\n12_3,6_7\n", to=tmp_path / "new")
    assert stored(tmp_path / "new") == {"1_23": {"shelf": b"4_5"}, "12_3": {"shelf": b"6_7"}}


def test_inspect_says_what_is_filled(folder):
    FeaturePublisher(folder, "item_id").update([1], {"genre": [2]})
    setting = "feature_inputs={price: {key: item_id, column: cost}}"
    text = CliRunner().invoke(app, ["inspect", str(folder), "--set", setting], catch_exceptions=False).stdout
    assert text.partition("Filled from features\n")[2].splitlines()[:3] == [
        "  history_genre  column genre of item_id, by history_item_id",
        "  genre          column genre of item_id, by item_id",
        '  price          no: the features of "item_id" have no column "cost"',
    ]
    with pytest.raises(ModelError, match='holds the features of "item_id"'):
        CliRunner().invoke(app, ["inspect", str(folder / "features" / "item_id")], catch_exceptions=False)


def test_the_commands_remove_replace_roll_back_and_compact(folder, publish, caplog):
    def run(*arguments):
        place = str(folder / "features" / "item_id")
        return json.loads(CliRunner().invoke(app, [*arguments, place, "--json"], catch_exceptions=False).stdout)

    publish(CSV)
    publish("item_id\n9\n", "--remove")
    assert stored(folder) == {7: STORED[7]}
    publish(CSV, "--replace", "--column", "genre")
    assert stored(folder) == {7: {"genre": 1}, 9: {"genre": 2}}
    run("rollback", "--to", "1")
    assert [entry["kind"] for entry in run("history")] == ["full", "delta", "full", "rollback"]
    said = publish("item_id,genre\n7,1\n").stderr
    assert "replaces a rollback" not in caplog.text + said
    assert run("compact", "--keep", "1")["pruned"] == [1, 2, 3, 4]
    assert stored(folder) == STORED


def test_two_jobs_share_a_set_unless_it_is_on_hold(tmp_path):
    prices, stock = FeaturePublisher(tmp_path, "id"), FeaturePublisher(tmp_path, "id")
    assert prices.update([1, 2], {"price": [1.0, 2.0], "stock": [5, 5]}) == 1
    assert stock.update([2], {"stock": [0]}, removed=[1]) == 2
    assert prices.update([3, 2], {"price": [3, 4], "stock": [True, False]}) == 3
    assert stored(tmp_path, "id") == {2: {"price": 4, "stock": 0}, 3: {"price": 3, "stock": 1}}
    Writer(tmp_path / "features" / "id", None).rollback(1, with_hold=True)
    with pytest.raises(ConflictError, match="on hold"):
        prices.update([1], {"price": [9]})


@pytest.mark.parametrize(
    ("keys", "columns", "message"),
    [
        ([1, 2], {"n": [1]}, 'column "n" has 1 values for 2 keys'),
        ([1, 2], {"n": [1, None]}, 'row 2, column "n": the value is missing'),
        ([1, 2], {"n": np.array([1, 2.5])}, 'row 2, column "n": 2.5 is not a INT64 value'),
        ([1, 2], {"s": ["a", 3]}, 'row 1, column "s": "a" is not a number|row 2'),
        ([1], {"s": ["a" * 2000]}, "2000 bytes; the limit is 1024"),
        ([1], {"n": ["a"]}, "is a string, and the column holds INT64"),
        (["a"], {"n": [1]}, "have int64 keys"),
    ],
)
def test_bad_values_are_refused(tmp_path, keys, columns, message):
    publisher = FeaturePublisher(tmp_path, "id")
    publisher.update([1, 2], {"n": [1, 2], "s": ["a", "b"]})
    with pytest.raises(DeltaError, match=message):
        publisher.update(keys, columns)
    assert publisher.version == 1


def test_a_key_cannot_lead_out_of_the_folder_and_a_repository_is_refused(folder):
    FeaturePublisher(folder, "a/../b").update([1])
    assert [path.name for path in (folder / "features").iterdir()] == ["a%2F..%2Fb"]
    with pytest.raises(SettingsError, match="dot"):
        FeaturePublisher(folder, "..")
    with pytest.raises(SettingsError, match="is a repository"):
        FeaturePublisher(folder.parent, "id").update([1])
