"""The same five rows in every form must give the same two requests."""

import gzip
import json
import sys

import numpy as np
import pytest

from freshrank.files import requests as request_files
from freshrank.loadgen.requests.rows import Grouping, load_requests
from freshrank.loadgen.spec import Counts
from session_group.errors import SettingsError
from session_group.plan import Port

BIG = 2**53 + 1
PORTS = [Port("user", "INT64", (-1,)), Port("history", "INT64", (-1, -1)), Port("price", "FP32", (-1, 1))]
ROWS = {
    "user": [BIG, BIG, BIG, 7, 7],
    "history": [[1, 2]] * 3 + [[3, 4]] * 2,
    "price": [0.5, 1234.5, 2.0, 3.0, 4.0],
    "clicked": [1, 0, 0, 1, 0],
}
RECORDS = [dict(zip(ROWS, row, strict=True)) for row in zip(*ROWS.values(), strict=True)]
REQUESTS = [
    {"user": BIG, "history": [1, 2], "price": ROWS["price"][:3], "clicked": [1, 0, 0]},
    {"user": 7, "history": [3, 4], "price": ROWS["price"][3:], "clicked": [1, 0]},
]
CSV = "user,history,price,clicked\n" + "".join('{user},"{history}",{price},{clicked}\n'.format(**r) for r in RECORDS)
EXCEL = (
    f"Clicks in May;;;;\r\n\r\n;USER; History ;Price;Clicked\r\n0;{BIG};1|2;0,5;TRUE\r\n1;{BIG};1|2;1.234,5;FALSE\r\n"
    f"2;{BIG};1|2;2;no\r\n;;;;\r\n3;7,0;3 4;3;Yes\r\n4;7;[3 4];4;0\r\n"
)
SPREAD = "history_1\thistory_0\tuser\tprice\tclicked\n" + "".join(
    "{history[1]}\t{history[0]}\t{user}\t{price}\t{clicked}\n".format(**record) for record in RECORDS
)
BY_USER = Grouping(shared=frozenset(["user", "history"]))


def check(path):
    requests, labels, _ = load_requests(path, PORTS, "clicked", BY_USER)
    assert [request["user"].tolist() for request in requests] == [[BIG], [7]]
    assert [request["history"].tolist() for request in requests] == [[[1, 2]], [[3, 4]]]
    assert [request["price"].tolist() for request in requests] == [one["price"] for one in REQUESTS]
    assert [one.tolist() for one in labels] == [one["clicked"] for one in REQUESTS]


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode(),
        gzip.compress(CSV.encode()),
        EXCEL.encode("utf-8-sig"),
        SPREAD.encode("utf-16"),
        "\n".join(json.dumps(record | {"user": str(record["user"]), "note": None}) for record in RECORDS).encode(),
        json.dumps(ROWS).encode(),
        "\r\n".join(map(json.dumps, REQUESTS)).encode("utf-8-sig"),
    ],
    ids=["csv", "gzip", "spreadsheet", "numbered columns", "json rows", "json columns", "json requests"],
)
def test_text_files(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    check(tmp_path / "file")


@pytest.mark.parametrize(
    "frame", ["// May\r\n{}", "# May\n\n{}\n# end", "/* in\nMay */ {}", "```json\n{}\n```\n", "```\n// May\n{}```"]
)
@pytest.mark.parametrize("body", [json.dumps(REQUESTS, indent=1), "\n// next\n".join(map(json.dumps, REQUESTS))])
def test_comments_and_markdown_fences_around_json_are_passed_over(tmp_path, frame, body):
    (tmp_path / "file").write_text(frame.format(body))
    check(tmp_path / "file")


def test_a_header_that_looks_like_a_comment_is_still_a_header(tmp_path):
    (tmp_path / "file").write_text("#tags,user,history,price\n[1],7,3 4,2\n")
    (request,), _, _ = load_requests(tmp_path / "file", PORTS, None, Grouping())
    assert request["history"].tolist() == [[3, 4]]


def test_npz_with_an_unused_array_of_objects(tmp_path):
    np.savez_compressed(tmp_path / "rows.npz", **ROWS, notes=np.array([None] * 5))
    check(tmp_path / "rows.npz")


def test_parquet(tmp_path, monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table(ROWS), tmp_path / "rows.parquet", row_group_size=2)
    check(tmp_path / "rows.parquet")
    parquet.write_table(pyarrow.table(ROWS | {"user": [1, None, 1, 2, 2]}), tmp_path / "rows.parquet")
    with pytest.raises(SettingsError, match='row 2, column "user": the value is missing'):
        check(tmp_path / "rows.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SettingsError, match="`parquet` extra"):
        check(tmp_path / "rows.parquet")


def test_a_big_npz_gives_its_first_rows_in_either_memory_order(tmp_path, monkeypatch):
    history = np.asfortranarray(np.arange(30_000).reshape(-1, 3))
    np.savez_compressed(tmp_path / "big.npz", user=np.arange(10_000), history=history, price=np.ones(10_000, ">f4"))
    monkeypatch.setattr(request_files, "MAX_FILE_BYTES", 40_000)
    requests, _, notes = load_requests(tmp_path / "big.npz", PORTS, None, Grouping(counts=Counts(100, 100)))
    read = np.concatenate([request["history"] for request in requests])
    assert 1000 < len(read) < 1200 and len(requests[0]["user"]) == 100
    np.testing.assert_array_equal(read, history[: len(read)])
    assert "only the first" in notes[0]
    with pytest.raises(SettingsError, match="over the limit"):
        request_files.read_requests((tmp_path / "big.npz").read_bytes(), "big.npz")


def test_a_group_column_gathers_rows_that_are_apart(tmp_path):
    (tmp_path / "rows.csv").write_text("id,user,history,price\nb,1,5,1\na,2,5 6,2\nb,1,5,3\n")
    requests, _, _ = load_requests(tmp_path / "rows.csv", PORTS, None, Grouping("id"))
    assert [request["price"].tolist() for request in requests] == [[1, 3], [2]]
    with pytest.raises(SettingsError, match="lists of several lengths"):
        load_requests(tmp_path / "rows.csv", PORTS, None, Grouping())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no request"),
        ("user,history,price,clicked\n", "no rows"),
        ("usr,history,price,clicked\n1,1,1,1", 'no column "user"; did you mean "usr"'),
        ("user,history,price,clicked\n1,1,1,1\n1,1,,1", 'line 3, column "price": the value is missing'),
        ("user,history,price,clicked\n1.5,1,1,1", "not a whole number"),
        ("user,history,price,clicked\n9.0072E+15,1,1,1", "has lost digits"),
        ("user,history,price,clicked\n9007199254740992.0,1,1,1", "has lost digits"),
        ("user;history;price;clicked\n1;1;1,234;1", "fraction or have a thousands separator"),
        ("user,history,price,clicked\n1,1,1,5,1", "line 2 has 5 values"),
        ("user,history,price,clicked\n1,[1 ... 9],1,1", "was shortened"),
        ("user,history,price,clicked\n1,1,1,4", "labels must be 0 or 1"),
        ('{"user": 1, "price": 2}', 'no column "history"'),
        ("PK\x03\x04 and no more", "not a zip file"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(SettingsError, match=message):
        check(tmp_path / "file")


def test_requests_beyond_those_wanted_are_not_read(tmp_path):
    np.savez(tmp_path / "many.npz", **{"0/x": [1], "1/x": [2], "10/x": np.array([None])})
    for data in ((tmp_path / "many.npz").read_bytes(), b'{"x": [1]}\n{"x": [2]}\n{"x": [null]}'):
        assert [request["x"].item() for request in request_files.read_requests(data, "many", 2)] == [1, 2]
