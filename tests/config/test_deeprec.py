import json
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from freshrank.config import deeprec as deeprec_config
from freshrank.config import notation
from freshrank.config.model import ModelSettings, parse_overrides
from freshrank.config.server import ServerSettings
from session_group.errors import SettingsError
from tests.api import models

CONFIG = {
    "session_num": 2,
    "select_session_policy": "MOD",
    "gpu_ids_list": "0,2",
    "intra_op_parallelism_threads": 12,
    "checkpoint_dir": "oss://bucket/a#b",
    "oss_access_key": "a-secret",
    "warmup_file_name": "warm_up.bin",
    "sesion_num": 3,
}
TEXT = json.dumps(CONFIG, indent=1)


@pytest.fixture
def translate(tmp_path, monkeypatch, caplog):
    def run(content):
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / "config.json").write_bytes(content.encode() if isinstance(content, str) else content)
        with caplog.at_level("INFO", "freshrank"):
            overrides = deeprec_config.translate(tmp_path / "config.json", ServerSettings(gateways=0))
        notes = [message.removeprefix("--deeprec-config: ") for message in caplog.messages]
        return ModelSettings.of(parse_overrides(overrides)), notes

    monkeypatch.setattr(deeprec_config, "usable_cores", lambda: 16)
    return run


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", ' # the "old" value, }\n').replace("{", "{ /* a\nb */ // c\n"),
        TEXT.replace("\n}", ",\n}"),
        {key.upper(): str(value) for key, value in CONFIG.items()},
        {"name": "service", "model_config": CONFIG},
        {"model_config": TEXT},
    ],
    ids=["plain", "windows", "utf-16", "comments", "last-comma", "all-text", "service", "service-text"],
)
def test_every_key_is_mapped_or_named_and_no_secret_is_shown(translate, content):
    settings, notes = translate(content)
    assert settings == ModelSettings(sessions=4, selection="by_connection", gpus=(0, 2), threads=3)
    assert sorted(note.split()[0].strip('"') for note in notes) == sorted(CONFIG)
    assert sum("does not apply" in note for note in notes) == 4
    assert "session_num" in next(note for note in notes if "sesion_num" in note)
    assert "a-secret" not in str(notes)


@pytest.mark.parametrize(
    ("more", "threads"),
    [
        ({}, 1),
        ({"use_per_session_threads": True}, 3),
        ({"use_per_session_threads": True, "intra_op_parallelism_threads": 64}, 4),
        ({"intra_op_parallelism_threads": 0}, None),
        ({"cpusets": "0-3;4,5"}, None),
    ],
)
def test_threads_are_shared_out_and_fit_the_machine(translate, more, threads):
    settings, _ = translate({"session_num": 4, "intra_op_parallelism_threads": 3} | more)
    assert settings.threads == threads
    assert settings.cpusets == (((0, 1, 2, 3), (4, 5)) if "cpusets" in more else ())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"session_num": -1}, "session_num"),
        ({"select_session_policy": "FAST"}, "select_session_policy"),
        ({"cpusets": "4-2"}, "cpusets"),
        ({"feature_store_type": "redis"}, "redis_url must be HOST:PORT"),
        ({"feature_store_type": "redis", "redis_url": "localhost:70000"}, "redis_url must be HOST:PORT"),
        ({"port": 1}, "none of DeepRec's"),
        ('{"session_num": 1, "session_num": 2}', "twice"),
        ('# one\n{"session_num": }', "line 2"),
        ("[]", "one JSON object"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        pytest.param(" " * 2**21, "limit", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(translate, content, cause):
    with pytest.raises(SettingsError, match=f"config.json.*{cause}"):
        translate(content)


@pytest.mark.parametrize(("gpus", "sessions"), [("", 3), ("1", 3), ("0,2", 6)])
def test_session_num_counts_for_each_gpu(translate, gpus, sessions):
    settings, _ = translate({"session_num": 3, "gpu_ids_list": gpus})
    assert settings.sessions == sessions


@pytest.mark.parametrize(
    ("url", "password", "address"),
    [
        ("127.0.0.1:7000", "s3cret@:/#% *é", "127.0.0.1:7000"),
        (" localhost ", 3141592, "localhost:6379"),
        ("redis://[::1]:7000/", "", "[::1]:7000"),
    ],
)
def test_redis_becomes_the_remote_tier_and_its_password_is_not_logged(tmp_path, caplog, url, password, address):
    config = {"feature_store_type": "Redis", "redis_url": url, "redis_password": password}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with caplog.at_level("INFO", "freshrank"):
        overrides = deeprec_config.translate(tmp_path / "config.json", ServerSettings(gateways=0))
    values = {key: notation.flag_value(text) for key, _, text in (each.partition("=") for each in overrides)}
    store = urlsplit(values.pop("remote_store"))
    assert values == {"table_tiers": "remote"}
    assert (store.scheme, store.netloc.rpartition("@")[2], store.path) == ("redis", address, "/2")
    assert unquote(store.password or "") == str(password)
    assert address in caplog.text
    assert not any(word in caplog.text for word in ("s3cret", "3141592", "does not apply"))


def test_a_password_in_redis_url_is_refused_and_not_shown(translate):
    with pytest.raises(SettingsError, match="no password") as caught:
        translate({"feature_store_type": "redis", "redis_url": "redis://:s3cret@localhost:6379"})
    assert "s3cret" not in str(caught.value)


def test_redis_settings_do_nothing_for_a_local_store(translate):
    settings, notes = translate({"feature_store_type": "local", "redis_url": "localhost:1", "redis_password": "x"})
    assert settings == ModelSettings()
    assert ["does not apply" in note for note in notes] == [True] * 3


def test_serve_takes_the_file_under_its_own_set_flags_and_logs_in_the_chosen_form(start, tmp_path):
    repository = models.write_repository(tmp_path / "models", ranker=models.ranker())
    config = {"session_num": 3, "use_per_session_threads": True, "intra_op_parallelism_threads": 1, "redis_url": "x"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = f"--deeprec-config={tmp_path / 'config.json'}", "--log-format=json"
    with start(repository, *flags, overrides=["threads=2"]) as server:
        assert [session.threads for session in server.status()[0].sessions] == [2, 2, 2]
        events = [json.loads(line) for line in server.log().splitlines() if "--deeprec-config" in line]
    levels = {event["message"].split()[1]: event["level"] for event in events}
    assert (levels["session_num"], levels["redis_url"]) == ("info", "warning")


def test_the_manual_names_every_mapped_key():
    manual = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    assert [key for key in deeprec_config.MAPPED if f"`{key}`" not in manual] == []
