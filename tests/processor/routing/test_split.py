"""The choice of an arm, the reading of keys and inputs from bytes, and a route's file."""

import re
from collections import Counter

import numpy as np
import pytest

from freshrank.config.route import describes_route, parse_route
from freshrank.processor.routing.inputs import first_value, keep_inputs
from freshrank.processor.routing.split import Split
from freshrank.service.top_k import TopK
from freshrank.telemetry.route_traffic import ArmTraffic
from session_group.errors import SettingsError
from session_group.tensors import Tensor, pack

KEYS = [b"%d" % user for user in range(8000)]


def arms_of(weights, route="r", keys=KEYS, among=None):
    split = Split(route, weights)
    return [split.choose(key, among) for key in keys]


@pytest.mark.parametrize("keys", [KEYS, [None] * len(KEYS)], ids=["sticky", "random"])
def test_shares_follow_the_weights(keys):
    counts = Counter(arms_of({"a": 7, "b": 2.5, "c": 0.5, "never": 0}, keys=keys))
    shares = {arm: count / len(keys) for arm, count in counts.items()}
    assert shares == pytest.approx({"a": 0.7, "b": 0.25, "c": 0.05}, abs=0.035)


def test_a_users_arm_is_the_same_in_every_release_and_in_any_order_of_the_file():
    for weights in ({"a": 1, "b": 1}, {"b": 50, "a": 50}):
        assert "".join(arms_of(weights, keys=KEYS[:24])) == "baaabbbabbabbaaaabaaabba"


def test_routes_split_users_independently():
    one, other = arms_of({"a": 1, "b": 1}, "one"), arms_of({"a": 1, "b": 1}, "other")
    assert np.mean(np.equal(one, other)) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_raising_a_weight_moves_users_only_to_that_arm_and_leaving_it_out_only_from_it(seed):
    random = np.random.default_rng(seed)
    weights = dict(zip("abcde", random.integers(1, 100, 2 + seed % 4).tolist(), strict=False))
    before, keys = arms_of(weights, keys=KEYS[:2000]), KEYS[:2000]
    raised, without = arms_of(weights | {"a": 2 * weights["a"]}, keys=keys), arms_of(weights, keys=keys, among="bcde")
    assert {new for old, new in zip(before, raised, strict=True) if old != new} == {"a"}
    assert {old for old, new in zip(before, without, strict=True) if old != new} == {"a"}


@pytest.mark.parametrize(
    "value", [np.array([7, 8]), np.array([[7]], np.uint8), np.array(7.0), np.array(["7", "8"], object)], ids=repr
)
def test_a_key_is_the_same_in_any_type(value):
    layout, data = pack({"tags": np.array(["x" * 300, ""], object), "price": np.ones(3), "user": value})
    assert first_value("user", layout.key, data) == b"7"
    assert first_value("other", layout.key, data) is None


def test_an_empty_input_is_no_key_and_any_float_is_one():
    for value, key in ([], None), ([0.5], b"0.5"), ([np.nan], b"nan"), ([np.inf], b"inf"):
        layout, data = pack({"user": np.array(value)})
        assert first_value("user", layout.key, data) == key


def test_leaving_inputs_out_gives_the_bytes_of_a_request_that_never_had_them():
    random = np.random.default_rng(0)
    for _ in range(200):
        arrays = {}
        for name in "abcdef":
            values = random.integers(10 ** random.integers(1, 9), size=random.integers(20))
            arrays[name] = values.astype(random.choice(["i1", "f4", "i8", "U12", "U12"]))
        names = frozenset(name for name in "abcdefg" if random.random() < 0.6)
        (layout, data), (kept, wanted) = pack(arrays), pack({n: a for n, a in arrays.items() if n in names})
        assert keep_inputs(names, layout.key, data) == (kept.key, wanted)


def test_a_shadow_is_compared_on_the_ranked_column():
    def answer(*columns):
        table = np.array(columns, np.float32).T
        return [Tensor("id", "INT64", (1,), bytes(8)), Tensor("score", "FP32", table.shape, table.tobytes())]

    rising, traffic = np.arange(20), ArmTraffic()
    traffic.compare(answer(rising, rising), answer(rising, np.roll(rising, -3)), None)
    assert (traffic.top_ten_overlap.sum, traffic.score_difference.sum) == pytest.approx((0.7, (17 * 3 + 3 * 17) / 20))
    traffic.compare(answer(rising, rising), answer(rising, -rising), TopK(3, "score", 0))
    assert traffic.top_ten_overlap.counts[-2] == traffic.score_difference.counts[0] == 1
    traffic.compare(answer(rising), answer(rising[:5]), None)
    traffic.compare(answer([]), answer([]), None)
    assert sum(traffic.top_ten_overlap.counts) == 2


@pytest.mark.parametrize(
    "data",
    [
        b"split: {a: 95, 2024: 5}\nsplit_by: user\n",
        b"Split:\r\n  a: 95%\r\n  '2024': 5 %\r\nsplit-by: user\r\nshadow:\r\n",
        "split: {a: '95', 2024: 5.0}  # é\nsplit_by: user".encode("utf-16"),
    ],
)
def test_a_file_is_read_as_people_write_it(data):
    settings = parse_route(data, "r", "config.yaml")
    assert (settings.split, settings.split_by, settings.shadow) == ({"a": 95, "2024": 5}, "user", {})
    assert describes_route(data)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no setting split"),
        ("split: {a: 1", "is not YAML"),
        ("split: {a: 1, a: 2}", 'repeats the key "a"'),
        ("split: {a:95}", '"a:95" has no number'),
        ("split: [a, b]", "write each model with a number"),
        ("split: {a: -1}", "split.a: Input should be greater than or equal to 0"),
        ("split: {a: .nan}", "finite"),
        ("split: {a: 0}", "a weight above 0"),
        ("split: {r: 1}", "is the route itself"),
        ("split: a\nshadow: {b: 101}", "shadow.b: Input should be less than or equal to 100"),
        ("split: a\nshadows: b", '"shadow"'),
        (f"split: {dict.fromkeys(range(33), 1)}", "at most 32"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(text, cause):
    with pytest.raises(SettingsError, match=re.escape(cause)):
        parse_route(text.encode(), "r", "config.yaml")


def test_the_settings_of_a_model_that_is_to_come_are_no_route():
    assert not describes_route(b"sessions: 2  # before the split")
    assert describes_route(b"split: {a")


def test_rankings_of_the_whole_catalogue_are_compared_by_key():
    def answer(scores):
        values, keys = np.array(list(scores.values()), np.float32), np.array(list(scores))
        shape = (len(scores),)
        return [Tensor("score", "FP32", shape, values.tobytes()), Tensor("top_k_keys", "INT64", shape, keys.tobytes())]

    traffic = ArmTraffic()
    traffic.compare(answer({5: 4, 6: 3, 7: 2, 8: 1}), answer({7: 3, 9: 2, 5: 1, 1: 0}), TopK(4))
    assert (traffic.top_ten_overlap.sum, traffic.score_difference.sum) == (0.5, 2)
