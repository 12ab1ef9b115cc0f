import itertools

import pytest

from freshrank.files.columns import Wanted
from freshrank.files.delimited import open_rows
from freshrank.files.text import decode_table

WANTED = Wanted((), label="clicked", group="user")


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", "::", " "])
def test_rows_are_read_only_as_they_are_asked_for(delimiter):
    endless = (f"{number}{delimiter}1\n" for number in itertools.count())
    found = open_rows(itertools.chain(["A title\n", f"user{delimiter}clicked\n"], endless), WANTED.locate)
    assert list(itertools.islice(found.rows, 2)) == [(3, ["0", "1"]), (4, ["1", "1"])]
    assert next(endless).startswith("30")


def test_a_missing_column_is_reported_from_the_header_and_not_from_a_wider_title():
    with pytest.raises(ValueError, match='no column "clicked"; did you mean "clickd"'):
        open_rows(["Clicks, by day, in May\n", "user,clickd\n"], WANTED.locate)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("tag\n" + "Ã©¶§∑≈ç√∫µ≤" * 9, "utf-8"), ("tag\nCrème €", "cp1252"), ("# coding: latin-1\né", "utf-8")],
)
def test_keys_are_decoded_by_what_is_valid_and_never_by_what_looks_likely(text, encoding):
    assert decode_table(text.encode(encoding)) == text
