"""`ingest` and the producer, with a real broker."""

import json
import random
import shutil
import threading
import time
from contextlib import closing

import numpy as np
import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import NewPartitions

from freshrank import ConflictError, FeaturePublisher, KafkaProducer, Publisher
from freshrank.checkpoints.errors import CheckpointError, StoreError
from freshrank.checkpoints.publishing import compaction
from freshrank.checkpoints.publishing.hold import release_hold
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.ingest import topic
from freshrank.ingest.client import TopicError
from freshrank.ingest.histories import ModelHistory
from freshrank.ingest.ingester import Counts
from session_group.errors import DeltaError
from tests.checkpoints.models import compact, opened, ranker, state
from tests.ingest.feeds import PASSWORD, Feed, features, newest, prices, user_row
from tests.support.calls import until

full = pytest.mark.full


def rows(ids, value):
    return {"user": (ids, np.full((len(ids), 4), value, np.float32))}


def test_rows_keys_and_features_are_published_once(feed):
    feed.send(user_row(1, 5), user_row(1, 6), prices([7], [1.5]))
    feed.send(user_row(2, 7), partition=2)
    producer = feed.producer(partition=1)
    producer.update({"item": (["é"], [[1, 2, 3, 4]])}, removed={"item_id": ["a"]}, weights={"dense": np.ones((12, 1))})
    producer.update_features("user_id", np.array([8]), {"price": np.array([2.5])})
    assert feed.drain() == Counts(updates=6, versions=3)
    weights, keys = state(feed.folder)
    assert (feed.users()[1:3], set(keys["item_id"]), weights["dense"].sum()) == ([6, 7], {"b", "é"}, 12)
    assert weights["item"][keys["item_id"]["é"]].tolist() == [1, 2, 3, 4]
    assert {key: cells["price"] for key, cells in features(feed.folder).items()} == {7: [1.5], 8: [2.5]}
    assert newest(feed.folder).ingest.offsets == {0: 3, 1: 2, 2: 1}
    assert feed.drain() == Counts()


@pytest.mark.parametrize("kept_bytes", [0, pytest.param(2**20, marks=full)])
def test_no_version_holds_part_of_a_step(feed, monkeypatch, kept_bytes):
    monkeypatch.setattr(topic, "_KEPT_PART_BYTES", kept_bytes)
    ranks = [feed.producer(partition=number, properties={"message.max.bytes": 1000}) for number in range(3)]
    ranks[1].stage(rows([0], -1))  # by a trainer that then died
    staged = [ranks[number].stage(rows(range(100 * number, 100 * number + 100), 1)) for number in range(3)]
    assert all(len(parts) > 1 for parts in staged)
    feed.send(user_row(300, 9))
    assert feed.drain().updates == 1
    assert {-1, 1}.isdisjoint(feed.users())
    ranks[0].end_step(staged)
    ranks[0].update(rows(range(300), 2))
    assert feed.drain(max_bytes=1) == Counts(updates=2, versions=2)
    assert [feed.users(version) for version in (4, 5)] == [[1] * 300 + [9], [2] * 300 + [9]]


def test_a_bad_message_stops_it_or_is_skipped(feed):
    feed.send(user_row(1, 1), prices([1], [1.0]), prices([1], ["dear"]), user_row(1, 2), b"{", user_row(2, 3))
    feed.send({"step_end": [[[1, 40]]]}, {"features": {"key": "usr_id"}}, None, user_row(-1, 0), user_row(3, 4))
    with pytest.raises(DeltaError, match=f'topic "{feed.topic}", partition 0, offset 2: .*"dear" is a string'):
        feed.drain()
    assert (feed.users()[1], features(feed.folder)[1]["price"]) == (1, [1])
    counts = feed.drain(skip_bad=True)
    assert (counts.updates, counts.skipped, feed.users()[1:4]) == (3, 6, [2, 3, 4])


@full
def test_an_update_of_many_messages_with_the_default_limits(feed):
    values = np.random.default_rng(0).random((300_000, 4), np.float32)
    feed.producer().update({"user": (range(len(values)), values)})
    assert feed.drain().updates == 1
    np.testing.assert_array_equal(state(feed.folder)[0]["user"], values)
    with pytest.raises(TopicError, match=r"message\.max\.bytes"):
        feed.producer(properties={"message.max.bytes": 10**7}).update({"user": (range(len(values)), values)})


@full
def test_a_failure_between_two_histories_repeats_nothing_in_either(feed, monkeypatch):
    feed.drain()
    feed.send(user_row(1, 1), prices([1], [1.0]))

    def fail(*_):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(ModelHistory, "_write", fail)
        feed.drain()
    FeaturePublisher(feed.folder, "user_id").update([1], {"price": [2.0]})
    assert feed.drain().updates == 1
    assert (feed.users()[1], features(feed.folder)[1]["price"]) == (1, [2])


@full
def test_kills_lose_and_repeat_nothing(feed):
    """Every message has a row or key of its own, so the commits' counts of rows show a repeat."""
    done, sent = threading.Event(), []

    def produce():
        while not done.wait(0.002):
            feed.send(user_row(number := len(sent), number), prices([number], [0.5]), partition=number % 3)
            sent.append(number)

    feed.send(prices([-1], [0.5]))
    feed.drain()
    (thread := threading.Thread(target=produce)).start()
    try:
        for _ in range(6):
            before = newest(feed.folder).version
            process = feed.start("--interval-ms=5", "--keep-versions=0")
            until(lambda before=before: newest(feed.folder).version > before + 2)
            time.sleep(random.random() / 10)
            process.kill()
            process.wait()
    finally:
        done.set()
        thread.join()
    feed.drain()
    assert (feed.users(), set(features(feed.folder))) == (sent, {-1, *sent})
    for history, tables in ((opened(feed.folder), 1), (opened(feed.folder / "features/user_id"), 2)):
        listing = history.list()
        assert sum(history.header(listing, version).row_count for version in listing.commits) == tables * len(sent)


@full
def test_it_goes_on_over_other_versions_waits_out_a_hold_and_stops_cleanly(feed, tmp_path):
    process = feed.start("--json")
    feed.send(user_row(1, 1))
    feed.await_offset(1)
    full_version = Publisher(feed.folder).publish(ranker(tmp_path / "next.onnx", last="Tanh"), keys={})
    feed.send(user_row(2, 2))
    feed.await_offset(2)
    Writer(feed.folder, None).rollback(full_version, with_hold=True)
    feed.send(user_row(3, 3))
    until(lambda: "on hold" in process.log())
    assert newest(feed.folder).parent == full_version
    release_hold(opened(feed.folder))
    feed.await_offset(3)
    assert feed.users() == [3 if row == 3 else value for row, value in enumerate(feed.users(full_version))]
    process.terminate()
    assert process.wait(60) == 0
    assert json.loads(process.log().splitlines()[-1]) == {"updates": 3, "versions": 4, "skipped": 0}


@full
def test_a_stop_publishes_what_has_been_read(feed):
    feed.send(user_row(1, 1), user_row(2, 2))
    ingester = feed.ingester(stopping=lambda: bool(ingester._pending))
    ingester.run()
    assert (ingester.counts.updates, feed.users()[1], feed.drain().updates) == (1, 1, 1)


@full
def test_automatic_compaction_keeps_the_offsets(feed, monkeypatch):
    monkeypatch.setattr(compaction, "_MIN_COMMITS", 8)
    feed.send(*(user_row(1, number / 100) for number in range(40)))
    with closing(feed.ingester(max_bytes=1, keep_versions=2)) as ingester:
        ingester.run(until_end=True)
    assert opened(feed.folder).list().versions[0] > 30
    assert feed.drain() == Counts()


@full
def test_the_producer_refuses_what_would_stop_ingest(feed):
    producer = feed.producer()
    for send, words in (
        (lambda: producer.update(rows([1], np.nan)), "not finite"),
        (lambda: producer.update_features("user_id", [1, 2], {"price": [1.0]}), "1 values for 2 keys"),
        (lambda: producer.update_features("user_id", [1], {"price": [{"a": 1}]}), "got `object`"),
        (lambda: producer.end_step(producer.stage(rows([1], 1))), "a list of what `stage` returned"),
        (lambda: producer.end_step([None]), "a list of what `stage` returned"),
    ):
        with pytest.raises(DeltaError, match=words):
            send()
    assert feed.drain().updates == 0


@full
def test_of_two_at_once_one_stops(feed):
    feed.drain()
    late = feed.ingester()
    feed.send(user_row(1, 1))
    feed.drain()
    with pytest.raises(ConflictError, match="another `freshrank ingest`"):
        late.run(until_end=True)
    assert newest(feed.folder).version == 3


def delete_before(feed, offset):
    admin = feed.broker.admin()
    (answer,) = admin.delete_records([TopicPartition(feed.topic, 0, offset)]).values()
    answer.result(60)


@full
def test_retention_is_an_error_only_if_it_took_what_was_not_published(feed):
    feed.send(prices([1], [1.0]))
    feed.drain()
    feed.send(user_row(1, 1))
    feed.drain()
    delete_before(feed, 2)  # which is past the offsets of the features
    assert feed.drain() == Counts()
    feed.send(user_row(2, 2), user_row(3, 3))
    delete_before(feed, 3)
    with pytest.raises(TopicError, match=r"partition 0: offset 2 is next, but retention .* starts at 3"):
        feed.drain()
    assert feed.spawn("--reset-to=earliest").wait(60) == 0
    assert (feed.drain().updates, feed.users()[3]) == (1, 3)


@full
def test_a_topic_that_is_created_again_is_refused_until_a_reset(feed):
    process = feed.start()
    feed.send(prices([1], [1.0]), user_row(1, 1))
    feed.await_offset(2)
    admin = feed.broker.admin()
    admin.delete_topics([feed.topic])[feed.topic].result(60)
    feed.broker.create_topic(3, feed.topic)
    assert process.wait(60) == 1
    assert "deleted and created again" in process.log()
    feed.reconnect()
    feed.send(prices([1], [2.0]), user_row(1, 2), user_row(2, 2))
    with pytest.raises(TopicError, match="deleted and created again"):
        feed.drain()
    feed.ingester().reset(latest=False)
    assert (feed.drain().updates, features(feed.folder)[1]["price"]) == (3, [2])
    feed.topic = feed.broker.create_topic()
    with pytest.raises(TopicError, match="is fed from topic"):
        feed.drain()
    feed.topic = "misspelt"
    with pytest.raises(TopicError, match='no topic "misspelt"'):
        feed.drain()


@full
def test_offsets_that_were_pruned_behind_a_hand_dropped_version_are_missed(feed, export):
    feed.send(user_row(1, 1))
    feed.drain()
    (feed.folder / "9").mkdir()
    shutil.copy(export, feed.folder / "9/model.onnx")
    assert feed.drain() == Counts()
    compact(opened(feed.folder), 1)
    with pytest.raises(CheckpointError, match="--reset-to"):
        feed.drain()
    feed.ingester().reset(latest=True)
    assert feed.drain() == Counts()


@full
def test_a_new_partition_is_read_and_an_aborted_transaction_is_not(feed):
    feed.start()
    admin = feed.broker.admin()
    admin.create_partitions([NewPartitions(feed.topic, 4)])[feed.topic].result(60)
    until(lambda: len(admin.list_topics(feed.topic, timeout=60).topics[feed.topic].partitions) == 4)
    producer = Producer({"bootstrap.servers": feed.broker.address, "transactional.id": feed.topic})
    producer.init_transactions(60)
    for row, end in ((1, producer.abort_transaction), (2, producer.commit_transaction)):
        producer.begin_transaction()
        producer.produce(feed.topic, json.dumps(user_row(row, 9)).encode(), partition=3)
        producer.flush(60)
        end(60)
    feed.await_offset(3, partition=3)
    assert [row for row, value in enumerate(feed.users()) if value == 9] == [2]


@full
def test_a_bucket_that_is_compacted(broker, s3_url, export):
    Publisher(s3_url).publish(export)
    with Feed(broker, s3_url) as feed:
        feed.send(*(user_row(1, number) for number in range(5)), prices([1], [1.0]))
        assert feed.drain(max_bytes=1) == Counts(updates=6, versions=7)
        assert compact(opened(s3_url), 1).pruned
        assert (feed.drain(), feed.users()[1], features(s3_url)[1]["price"]) == (Counts(), 4, [1])


@full
def test_tls_and_sasl_keep_the_password_out_of_the_log(feed, authority, tmp_path):
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    address, path = feed.broker.secured_address, tmp_path / "client.properties"
    properties = {
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(tmp_path / "ca.pem"),
        "sasl.mechanism": "PLAIN",
        "sasl.username": "trainer",
        "sasl.password": PASSWORD,
    }
    with KafkaProducer(address, feed.topic, properties=properties) as producer:
        producer.update(rows([1], 4))
    for change, status, words in (
        ({"sasl.password": f"{PASSWORD}x"}, 1, "Invalid username or password"),
        ({"sasl.passwrd": PASSWORD}, 1, "sasl.passwrd"),
        ({"sasl.jaas.config": f'Login required password="{PASSWORD}";'}, 1, "JAAS"),
        ({}, 0, "updates: 1"),
    ):
        path.write_text("".join(f"{name}={value}\n" for name, value in (properties | change).items()))
        process = feed.spawn(f"--properties={path}", "--until-end", address=address)
        assert process.wait(60) == status, process.log()
        assert words in process.log()
        assert PASSWORD not in process.log()


@full
def test_it_waits_for_a_broker_that_is_down_at_the_start_or_later(feed):
    running = feed.start()
    feed.send(user_row(1, 1))
    feed.await_offset(1)
    feed.broker.kill()
    try:
        waiting, stopped = feed.spawn("--until-end"), feed.spawn()
        for process in (running, waiting, stopped):
            until(lambda process=process: "trouble with Kafka" in process.log())
        stopped.terminate()
        assert stopped.wait(60) == 0
        with pytest.raises(TopicError, match=r"did not confirm.*refused"):
            feed.producer(properties={"message.timeout.ms": 500}).update(rows([1], 2))
    finally:
        feed.broker.start()
    assert waiting.wait(120) == 0
    feed.reconnect()
    feed.send(user_row(1, 3))
    feed.await_offset(2)
    assert (running.poll(), feed.users()[1]) == (None, 3)
