from datetime import UTC, datetime

import pytest

from freshrank.demo import ratings_file
from freshrank.demo.ratings_file import read_ratings
from session_group.errors import SettingsError

ROWS = [(7, 2**53 + 1, 4.5, 1_400_000_000), (3, 10, 3.5, 900_000_000), (7, 11, 4.0, 1_000_000_000)]
HEADER = "userId,movieId,rating,timestamp\n"


def lines(form):
    return "".join(form.format(u=u, m=m, r=r, t=t, date=datetime.fromtimestamp(t, UTC)) + "\n" for u, m, r, t in ROWS)


PLAIN = HEADER + lines("{u},{m},{r},{t}")
FORMS = {
    "plain": PLAIN.encode(),
    "byte-order mark and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "carriage returns alone": PLAIN.replace("\n", "\r").encode(),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "semicolons and decimal commas": ("sep=;\n" + PLAIN.replace(",", ";").replace(".", ",")).encode(),
    "MovieLens 1M": lines("{u}::{m}::{r}::{t}").encode(),
    "MovieLens 100K": lines("{u}\t{m}\t{r}\t{t}").encode(),
    "other names and order": ("Time Stamp, Stars, ITEM_ID, User ID\n" + lines("{t}, {r}, {m}, {u}")).encode(),
    "typed names": ("user_id:token,item_id:token,rating:float,timestamp:float\n" + lines("{u},{m},{r},{t}")).encode(),
    "a pandas index and float ids": ("," + HEADER + lines("0,{u}.0,{m}.0,{r},{t}")).encode(),
    "titles in a code page": ("title," + HEADER + lines('"#1 Amélie, The",{u},{m},{r},{t}')).encode("cp1252"),
    "a title, blank lines and a comment": ("My ratings\n\n" + PLAIN + ",,,\n\n# the end\n").encode(),
    "dates": (HEADER + lines("{u},{m},{r},{date:%Y-%m-%d %H:%M:%S}")).encode(),
    "grouped digits": (HEADER + lines('{u},{m},{r},"{t:,}"')).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_is_read_in_time_order_however_it_was_saved(tmp_path, form):
    (path := tmp_path / "ratings.csv").write_bytes(FORMS[form])
    ratings = read_ratings(path)
    assert ratings.users.tolist() == [3, 7, 7]
    assert ratings.movies.tolist() == [10, 11, 2**53 + 1]
    assert ratings.liked.tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("PK\3\4", "unpack it"),
        ("movieId,title,genres\n1,Heat,Crime\n", "no column userId, rating, timestamp"),
        ("userId,movieId,rating\n1,2,3\n", "no column timestamp"),
        ("userId,movieId,rating,Rating,timestamp\n", 'names the column "rating" more than once'),
        (PLAIN + "1,2,nan,5\n", 'line 5: rating is "nan"; it must be a number from 0 to 5'),
        (PLAIN + "1,2,8,5\n", 'line 5: rating is "8"'),
        (PLAIN + "#N/A,2,3,5\n", 'line 5: userId is "#N/A"'),
        (PLAIN + "1,1.000,3,5\n", 'line 5: movieId is "1.000"'),
        (PLAIN + f"{2**63},2,3,5\n", "up to 64 bits"),
        (PLAIN + "1,2,3,01/02/2024\n", "a date such as 2018-09-24"),
        (PLAIN + "1,2,3\n", "line 5 has 3 values, and there are 4 columns"),
        (PLAIN + "1,2,3,5,900\n", "line 5 has 5 values, and there are 4 columns"),
        (HEADER + "1,2,3,0\n1,3,4,0\n", "the same timestamp"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, message):
    (path := tmp_path / "ratings.csv").write_text(text)
    with pytest.raises(SettingsError, match=message):
        read_ratings(path)


def test_a_missing_file_and_a_folder_are_named_as_such(tmp_path):
    with pytest.raises(SettingsError, match="No such file"):
        read_ratings(tmp_path / "absent.csv")
    with pytest.raises(SettingsError, match="it is a folder"):
        read_ratings(tmp_path)


@pytest.mark.parametrize(("limit", "size"), [("MAX_RATINGS", len(ROWS)), ("MAX_FILE_BYTES", len(PLAIN))])
def test_a_file_may_reach_each_limit_but_not_pass_it(tmp_path, monkeypatch, limit, size):
    (path := tmp_path / "ratings.csv").write_text(PLAIN)
    monkeypatch.setattr(ratings_file, limit, size)
    assert len(read_ratings(path)) == len(ROWS)
    monkeypatch.setattr(ratings_file, limit, size - 1)
    with pytest.raises(SettingsError, match="over the limit"):
        read_ratings(path)
