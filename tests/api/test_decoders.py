"""Whatever arrives, a decoder gives a buffer that matches its layout or an InvalidRequestError."""

import asyncio
import contextlib
import itertools
import json
import zlib
from unittest import mock

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from freshrank.api import protocol
from freshrank.api.grpc import codec as grpc_codec
from freshrank.api.header_cache import HeaderCache
from freshrank.api.http import body as http_body
from freshrank.api.http import json_structure
from freshrank.api.http.codec import HttpDecoder
from freshrank.api.options import Limits
from freshrank.service.interface import Answer, Call
from freshrank_client import _codec as client_codec
from freshrank_client import _messages as messages
from session_group.errors import InvalidRequestError, TooLargeError
from session_group.tensors import DTYPES, Layout, Tensor, datatype_of, encode, pack, unpack
from tests.api.calls import infer_message

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
numbers = st.sampled_from([dtype for dtype in DTYPES.values() if dtype.kind != "O"]).flatmap(
    lambda dtype: arrays.arrays(dtype, shapes, elements={"allow_nan": False, "allow_infinity": False})
)
strings = arrays.arrays(object, shapes, elements=st.text(max_size=4))
requests = st.dictionaries(st.text(max_size=4), numbers | strings, min_size=1, max_size=4)
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.sampled_from([10**400, "NaN"])
)
anything = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
)
datatypes = st.sampled_from([*DTYPES, "fp32", "BF16", ""])
loose_shapes = st.lists(st.integers(-1, 3) | st.just(2**62), max_size=2)

# Shared, so that examples also meet each other's cached headers.
grpc_decoder, http_decoder = grpc_codec.GrpcDecoder(Limits()), HttpDecoder(Limits())


def over_grpc(message):
    call, _ = grpc_decoder.decode(message, 0, 0)
    return call.layout_key, call.data


def over_http(body, json_bytes=None):
    header, data, *_ = http_decoder.decode(body, json_bytes)
    return header.layout.key, data


def packed(inputs):
    layout, data = pack(inputs)
    return layout.key, data


def http_request(inputs, binary):
    """The body and the length of its JSON. Inputs take turns through `binary` to choose their form."""
    tensors, tail = [], b""
    for position, (name, array) in enumerate(inputs.items()):
        tensors.append({"name": name, "datatype": datatype_of(array), "shape": array.shape})
        if binary[position % len(binary)]:
            tensors[-1]["parameters"] = {"binary_data_size": len(encode(array))}
            tail += encode(array)
        else:
            tensors[-1]["data"] = array.tolist()
    text = json.dumps({"inputs": tensors}).encode()
    return text + tail, len(text)


def assert_sound_or_refused(decode, *request):
    try:
        key, data = decode(*request)
    except InvalidRequestError:
        return
    assert b"".join(map(encode, unpack(Layout.from_key(key), data).values())) == data


def damage(data, message):
    start = data.draw(st.integers(0, len(message)))
    return message[:start] + data.draw(st.binary(max_size=2)) + message[start + data.draw(st.integers(0, 2)) :]


@seeded
@given(requests, st.lists(st.booleans(), min_size=1, max_size=2))
def test_every_encoding_gives_the_same_layout_and_bytes(inputs, binary):
    for _ in ("parsed", "cached"):
        assert over_grpc(client_codec.encode_request("m", inputs)) == packed(inputs)
        assert over_http(*http_request(inputs, binary)) == packed(inputs)


@seeded
@given(
    arrays.arrays(object, shapes, elements=st.text('[],{}"\\ xø', max_size=4)) | numbers,
    st.sampled_from([None, 1]),
    st.integers(1, 9),
)
def test_json_data_is_the_same_wherever_it_is_cut_into_pieces(array, indent, piece_bytes):
    tensor = {"name": "x", "datatype": datatype_of(array), "shape": array.shape, "data": array.tolist()}
    with mock.patch.object(json_structure, "PIECE_BYTES", piece_bytes):
        body = json.dumps({"inputs": [tensor]}, indent=indent, ensure_ascii=False).encode()
        assert over_http(body) == packed({"x": array})


@seeded
@given(st.recursive(st.just(7), lambda inner: st.lists(inner, max_size=2), max_leaves=8), st.integers(1, 9))
def test_ragged_json_data_is_refused_whatever_its_count(data, piece_bytes):
    def decode(shape):
        tensor = {"name": "x", "datatype": "INT8", "shape": shape, "data": data}
        with mock.patch.object(json_structure, "PIECE_BYTES", piece_bytes):
            return over_http(json.dumps({"inputs": [tensor]}).encode())[1]

    try:
        shape = np.shape(data)
    except ValueError:
        for outer, count in itertools.product([(), (2,), (2, 2)], range(5)):
            with pytest.raises(InvalidRequestError):
                decode([*outer, count])
    else:
        assert decode(shape) == np.int8(data).tobytes()


@seeded
@given(requests, st.integers(0, 2**62))
def test_the_client_reads_back_a_reply(outputs, version):
    results = [Tensor(name, datatype_of(array), array.shape, encode(array)) for name, array in outputs.items()]
    call = Call("m", None, (), b"", b"", 0, 0)
    prediction = client_codec.decode_reply(grpc_codec.encode_reply(call, "id", Answer(0, version, results)))
    assert (packed(prediction), prediction.version) == (packed(outputs), version)


@seeded
@given(requests, st.data())
def test_a_damaged_grpc_request_is_sound_or_refused(inputs, data):
    assert_sound_or_refused(over_grpc, damage(data, client_codec.encode_request("m", inputs)))


@seeded
@given(requests, st.lists(st.booleans(), min_size=1, max_size=2), st.data())
def test_a_damaged_http_request_is_sound_or_refused(inputs, binary, data):
    body, json_bytes = http_request(inputs, binary)
    assert_sound_or_refused(over_http, damage(data, body), json_bytes)


@seeded
@given(datatypes, loose_shapes, st.lists(scalars, max_size=3) | anything, st.none() | anything)
def test_any_json_tensor_is_sound_or_refused(datatype, shape, values, size):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "data": values}
    assert_sound_or_refused(over_http, json.dumps({"inputs": [tensor]}).encode())
    assert_sound_or_refused(over_http, json.dumps({"inputs": [tensor | {"shape": [1], "data": size}]}).encode())
    tensor |= {"data": None, "parameters": {"binary_data_size": size}}
    text = json.dumps({"inputs": [tensor]}).encode()
    assert_sound_or_refused(over_http, text + bytes(4), len(text))


@seeded
@given(st.dictionaries(st.sampled_from(["inputs", "outputs", "parameters", "id"]), st.just([]) | anything), st.binary())
def test_any_document_or_bytes_are_sound_or_refused(document, noise):
    assert_sound_or_refused(over_http, json.dumps(document).encode())
    assert_sound_or_refused(over_http, noise)
    assert_sound_or_refused(over_grpc, noise)


@seeded
@given(
    datatypes,
    loose_shapes,
    st.sampled_from(["int", "int64", "uint", "fp32"]),
    st.lists(st.integers(0, 2**17), max_size=3),
)
def test_any_typed_contents_are_sound_or_refused(datatype, shape, field, values):
    message = messages.ModelInferRequest()
    message.inputs.add(name="x", datatype=datatype, shape=shape, contents={f"{field}_contents": values})
    assert_sound_or_refused(over_grpc, message.SerializeToString())


def decompress(body, encoding, limit):
    return asyncio.run(http_body.decompress(body, encoding, limit, lambda _: None))


@pytest.mark.parametrize("randomness", [1, 256])
def test_decompression_in_steps_loses_nothing_and_sees_what_follows_the_end(randomness):
    plain = np.random.default_rng(0).integers(0, randomness, 2**20, np.uint8).tobytes()
    body = zlib.compress(plain, 1, 31)
    assert decompress(body, b"gzip", len(plain)) == plain
    for damaged in (body[:-1], body + b"x", body + bytes(2**20)):
        with pytest.raises(InvalidRequestError, match="not one whole gzip stream"):
            decompress(damaged, b"gzip", len(plain))


@seeded
@given(st.binary(max_size=200), st.sampled_from([(b"gzip", 31), (b"deflate", 15), (b"deflate", -15)]), st.data())
def test_decompression_is_exact_and_bounded(plain, kind, data):
    encoding, window = kind
    body = zlib.compress(plain, 6, window)
    assert decompress(body, encoding, len(plain)) == plain
    if plain:
        with pytest.raises(TooLargeError):
            decompress(body, encoding, len(plain) - 1)
    with contextlib.suppress(InvalidRequestError, TooLargeError):
        assert len(decompress(damage(data, body), encoding, 100)) <= 100


@seeded
@given(
    st.dictionaries(
        st.sampled_from(["timeout", "priority", "top_k", "top_k_output", "top_k_column", "min_version", "traffic"]),
        st.integers(0, 3) | st.integers(2**62, 2**65) | st.sampled_from(["1", "²", "٣", "benchmark"]) | anything,
        max_size=3,
    )
)
def test_any_parameters_are_refused_or_make_a_call_that_can_cross_a_link(values):
    with contextlib.suppress(InvalidRequestError):
        given = http_decoder.decode(json.dumps({"inputs": [], "parameters": values}).encode(), None)[3]
        given.apply(call := Call("m", None, (), b"", b"", 0, 5.0))
        assert call.deadline > 5
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(call), type=Call) == call


@seeded
@given(st.data())
def test_damaged_grpc_parameters_are_sound_or_refused(data):
    message = infer_message("m", {"x": [1]}, "id", timeout=5, top_k=2.0, top_k_output="y", traffic="benchmark")
    assert_sound_or_refused(over_grpc, damage(data, message))


@seeded
@given(
    st.recursive(
        st.text('[]{}"\\x', max_size=4),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text('[}"\\', max_size=2), inner, max_size=2),
    )
)
def test_depth_is_measured_exactly_whatever_strings_hold(value):
    def depth(value):
        inner = list(value.values()) if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)

    document = {"inputs": [], "extra": [value]}
    HttpDecoder(Limits(max_json_depth=depth(document))).decode(json.dumps(document).encode(), None)
    with pytest.raises(InvalidRequestError, match="max-json-depth"):
        HttpDecoder(Limits(max_json_depth=depth(document) - 1)).decode(json.dumps(document).encode(), None)


def test_a_repeated_layout_is_parsed_once_whatever_its_id_and_data(monkeypatch):
    parses, read_layout = [], protocol.read_layout
    monkeypatch.setattr(protocol, "read_layout", lambda inputs: parses.append(1) or read_layout(inputs))
    for number in range(3):
        inputs = {"only here": np.array([number])}
        with_id = messages.ModelInferRequest(id=str(number)).SerializeToString()
        assert over_grpc(client_codec.encode_request("m", inputs) + with_id) == packed(inputs)
        body, json_bytes = http_request(inputs, [True])
        assert over_http(b'{"id":"%d",' % number + body[1:], json_bytes + 9) == packed(inputs)
    assert len(parses) == 2


def test_the_header_cache_keeps_to_its_budget():
    cache = HeaderCache(budget_bytes=100_000)
    for key in range(1000):
        cache.put(key, "header", header_bytes=1000, tensors=1)
    cache.put("huge", "header", header_bytes=50_000, tensors=1)
    assert cache.get(999) == "header"
    assert cache.get("huge") is None
    assert sum(cache.get(key) is not None for key in range(1000)) < 100
