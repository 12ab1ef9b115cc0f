"""String keys on their way from a request's bytes to codes."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from session_group.delta import Vocabulary, key_codes
from session_group.errors import InvalidRequestError, UnknownIdError
from session_group.execution.string_keys import KeyHasher
from session_group.tensors import Entry, Layout, pack, pack_strings, skip_strings, unpack
from tests.support.calls import call
from tests.support.models import echo


def hashed(arrays, *keyed):
    layout, data = pack(arrays)
    hasher = KeyHasher(layout, keyed)
    return unpack(hasher.layout, hasher.hash(data))


def test_keys_of_every_length_get_the_publishers_codes_and_other_inputs_pass_through():
    keys = np.array([letter * length for letter in "a\0é😀" for length in (*range(260), 5000)], object)
    others = {"price": np.float32([1, 2, 3]), "words": np.array([b"one", b"", b"\xff"], object)}
    got = hashed({"first": keys, **others, "last": np.full((2, 9), "", object)}, "first", "last")
    np.testing.assert_array_equal(got["first"], key_codes(keys))
    np.testing.assert_array_equal(got["last"], key_codes(np.full((2, 9), "", object)))
    assert {name: got[name].tolist() for name in others} == {name: array.tolist() for name, array in others.items()}


def test_keys_get_the_same_codes_from_a_build_of_xxhash_that_hides_its_c_function():
    script = """
import ctypes, xxhash
xxhash._xxhash.__file__ = None  # the interpreter itself
assert not hasattr(ctypes.CDLL(xxhash._xxhash.__file__), "XXH3_64bits")
from tests.session_group.execution import test_string_keys as tests
tests.test_keys_of_every_length_get_the_publishers_codes_and_other_inputs_pass_through()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, cwd=Path(__file__).parents[3])


@pytest.mark.parametrize(("before", "after"), [(b"", 0), (b"1234567", 16)])
def test_a_key_is_refused_exactly_when_it_is_not_utf8(before, after):
    firsts = b"\x7f\x80\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xff"
    seconds = [b"", *(bytes([byte]) for byte in b"\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0")]
    rests = [b"", b"\x80", b"a", b"\xbf\xbf", b"\x80a", b"\x80\x80\x80"]
    for first, second, rest in itertools.product(firsts, seconds, rests):
        key = before + bytes([first]) + second + rest
        arrays = {"id": np.array([key], object), "after": np.full(after, 0x80, np.uint8)}
        if key.decode(errors="ignore").encode() == key:
            assert hashed(arrays, "id")["id"] == key_codes(arrays["id"])
        else:
            with pytest.raises(InvalidRequestError, match='input "id" holds a string that is not UTF-8'):
                hashed(arrays, "id")


def test_data_that_ends_early_is_refused_wherever_it_ends():
    layout, data = pack({"id": np.array(["ab", "", "cde"]), "price": np.float32([1])})
    for size in range(len(data)):
        with pytest.raises(InvalidRequestError, match=f'input "{"id" if size < 17 else "price"}": the data is too'):
            KeyHasher(layout, ["id"]).hash(data[:size])
    for lie in (bytes(40), b"\xff" * 40):
        with pytest.raises(InvalidRequestError, match="too short"):
            KeyHasher(Layout([Entry("id", "BYTES", (2**40,))]), ["id"]).hash(lie)


def test_strings_are_skipped_whatever_their_lengths_and_bytes():
    random = np.random.default_rng(0)
    lengths = [*random.integers(256, size=200).tolist(), 256, *[0] * 40, 70_000, *range(40)]
    data = pack_strings(random.choice(np.uint8([0, 1, 10, 255]), length).tobytes() for length in lengths)
    for count in range(len(lengths) + 1):
        assert skip_strings(data, 0, count) == (4 * count + sum(lengths[:count]), 0)
    assert skip_strings(data, 0, len(lengths) + 1)[0] > len(data)
    assert skip_strings(data[:-1], 0, len(lengths))[0] >= len(data)
    for limit in (100, 255, 256):
        assert skip_strings(data, 0, len(lengths), limit)[1] == next(length for length in lengths if length > limit)


def test_a_request_that_runs_in_pieces_keeps_its_keys(serve):
    keys = np.array([f"clé {row}" for row in range(16)], object)
    group = serve(echo(), vocabularies={"id": Vocabulary(("id",), "string", keys, np.arange(16))}, max_batch_rows=3)
    assert call(group.submit, {"id": keys[::-1]})["rows"][:, 0].tolist() == list(range(60, -1, -4))
    with pytest.raises(UnknownIdError, match='key "inconnue"'):
        call(group.submit, {"id": np.append(keys, "inconnue")})
