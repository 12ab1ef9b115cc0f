"""The native transport's shortcut through a request changes no result, whatever the bytes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.api.grpc.codec import GrpcDecoder
from freshrank.api.options import Limits
from session_group.errors import FreshrankError
from tests.api.calls import infer_message

native = pytest.importorskip("freshrank.api.grpc._native", reason="the native transport was not built")

REQUESTS = [
    infer_message("m", {"a": [1, 2], "b": np.ones((2, 40), np.float32)}),
    infer_message("m", {"a": [3], "empty": np.zeros(0)}, "größe", ["y"], top_k=2, priority=1),
    infer_message("m", {"words": np.array(["one", ""], object), "a": [4]}, "id"),
]
# Shared, so that a damaged request meets the remembered header of a sound one.
plain, quick = GrpcDecoder(Limits()), GrpcDecoder(Limits(), native.split)


def outcome(decoder, message):
    try:
        return decoder.decode(message, 0, 0)
    except FreshrankError as error:
        return type(error), str(error)


def test_a_layout_that_has_been_seen_is_not_parsed_again(monkeypatch):
    expected = [outcome(quick, message) for message in REQUESTS[:2]]
    monkeypatch.setattr(quick, "_parse", None)
    assert [quick.decode(message, 0, 0) for message in REQUESTS[:2]] == expected


@settings(derandomize=True, deadline=None, database=None, max_examples=600)
@given(st.sampled_from(REQUESTS), st.integers(0, 120), st.integers(0, 2), st.binary(max_size=3), st.booleans())
def test_a_damaged_request_is_read_or_refused_as_protobuf_alone_would(sound, start, removed, added, from_the_end):
    start = max(len(sound) - start, 0) if from_the_end else start
    for message in (sound, sound[:start] + added + sound[start + removed :]):
        assert outcome(quick, message) == outcome(plain, message)
