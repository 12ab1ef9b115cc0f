"""A route's life in a processor of this process: edits, bad edits, arms that are not ready, shadows under load."""

import asyncio
import shutil
import time

import numpy as np
import obstore
import pytest

from freshrank import EmbeddedProcessor, Publisher
from freshrank.checkpoints.storage.s3_bucket import Bucket
from freshrank.processor.dispatcher import Dispatcher
from freshrank.processor.local_service import LocalService
from freshrank.processor.routing import shadows
from freshrank.service.interface import Call
from freshrank.telemetry.metrics import Metrics
from session_group.errors import NotFoundError, UnavailableError
from session_group.tensors import pack
from tests.processor.serving import filled
from tests.support.calls import until
from tests.support.models import save

VALUES = {"a": 1, "b": 2, "c": 3}


def call_for(user, name="r", **options):
    layout, data = pack({"user": np.array([user]), "id": np.arange(12)})
    return Call(name, None, (), layout.key, data, 0, time.monotonic(), **options)


class Repository:
    """Each model's every score is its number in `VALUES`."""

    def __init__(self, path):
        self.path, self.processor = path, None

    def add(self, *models):
        for model in models:
            save(filled(VALUES[model]), self.path / model / "1" / "model.onnx")

    def write(self, text, name="r"):
        (self.path / name).mkdir(parents=True, exist_ok=True)
        (self.path / name / "config.yaml").write_text(text)

    def status(self):
        return next(iter(self.processor.route_status()), None)

    def weights(self):
        return {arm.model: arm.weight for arm in self.status().arms if arm.role == "arm"} if self.status() else {}

    def service(self):
        return LocalService(Dispatcher(self.processor, Metrics(self.processor)))

    def ask(self, users=40, name="r"):
        """The model that answers each user."""

        async def ask_all():
            service = self.service()
            return await asyncio.gather(*(service.infer(call_for(user, name)) for user in range(users)))

        answers = asyncio.run(ask_all())
        models = [dict(answer.parameters)["served_by"] for answer in answers]
        assert [answer.results[0].array()[0, 0] for answer in answers] == [VALUES[model] for model in models]
        return models


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "models")


@pytest.fixture
def routed(repository, serve):
    def open_with(text, models="ab", **flags):
        repository.add(*models)
        repository.write(text)
        repository.processor = serve(repository.path, **flags).processor
        return repository

    return open_with


def test_a_bad_edit_leaves_the_last_good_route_and_says_why(routed, caplog):
    routes = routed("split: {a: 1, b: 1}\nsplit_by: user")
    before = routes.ask()
    assert set(before) == {"a", "b"}
    for text, cause in (("split: {a: x}", "split.a"), ("", "no setting split"), ("split: {aa: 9, b: 1}", 'model "aa"')):
        routes.write(text)
        until(lambda cause=cause: cause in routes.status().reason)
        assert (routes.status().state, routes.status().edit_refused, routes.ask()) == ("ready", True, before)
        assert cause in caplog.text
    (routes.path / "r" / "config.yaml").unlink()
    until(lambda: "has gone" in routes.status().reason)
    assert routes.ask() == before

    routes.write("split: b")
    until(lambda: not routes.status().reason)
    assert set(routes.ask()) == {"b"}
    assert routes.status().arms[0].answered == 5 * before.count("b") + 40


def test_an_edit_waits_for_its_only_arm_and_needs_no_poll(routed):
    routes = routed("split: a", "a", poll_interval_s=60)
    (broken := routes.path / "c" / "1").mkdir(parents=True)
    (broken / "model.onnx").write_bytes(b"not a model")
    routes.write("split: {a: 0, c: 100}")
    until(lambda: "waits until an arm is ready" in routes.status().reason)
    assert set(routes.ask()) == {"a"}
    save(filled(3), routes.path.parent / "2" / "model.onnx").parent.rename(routes.path / "c" / "2")
    until(lambda: routes.weights() == {"a": 0, "c": 100})
    assert set(routes.ask()) == {"c"}


def test_an_arm_that_is_not_ready_gives_its_share_away_and_takes_it_back(routed):
    routes = routed("split: {a: 1, b: 1, c: 1}\nsplit_by: user")
    without, arm = routes.ask(), routes.status().arms[2]
    assert (arm.model, arm.version, arm.reason) == ("c", None, "there is no such model")
    routes.add("c")
    until(lambda: routes.status().arms[2].version)
    moved = [new for old, new in zip(without, routes.ask(), strict=True) if old != new]
    assert moved == ["c"] * arm.diverted != []


def test_a_route_with_no_ready_arm_is_unavailable_and_one_whose_folder_has_gone_is_not_found(routed):
    routes = routed("split: {c: 1, a: 0}", "a", unload_after_s=0)
    for use in (lambda: routes.ask(1), lambda: routes.processor.metadata("r")):
        with pytest.raises(UnavailableError, match='route "r" is not ready: model "c": there is no such model'):
            use()
    assert (routes.status().state, routes.status().refused) == ("failed", 1)
    shutil.rmtree(routes.path / "r")
    until(lambda: not routes.status())
    with pytest.raises(NotFoundError):
        routes.ask(1)


def test_a_models_name_becomes_a_routes_and_a_models_again(routed):
    routes = routed("sessions: 1", "a")
    assert routes.status() is None
    routes.write("split: b", "a")
    (routes.path / "a" / "1").rename(routes.path.parent / "1")
    routes.add("b")
    until(lambda: not routes.processor.has_model("a"))
    assert set(routes.ask(name="a")) == {"b"}
    routes.write("", "a")
    (routes.path.parent / "1").rename(routes.path / "a" / "1")
    until(lambda: not routes.status())
    assert routes.processor.metadata("a").platform == "onnxruntime_onnx"


def test_copies_wait_while_a_model_is_busy_and_are_dropped_past_their_limits(routed, monkeypatch):
    routes, busy = routed("split: a\nshadow: {b: 100}"), [True]
    monkeypatch.setattr(routes.processor, "is_busy", lambda: busy[0])
    monkeypatch.setattr(shadows, "MAX_WAITING_COPIES", 5)
    monkeypatch.setattr(shadows, "MAX_WAIT_S", 60)

    def counts():
        return routes.status().arms[1].answered, routes.status().arms[1].dropped

    async def scenario():
        service = routes.service()
        for user in range(8):
            await service.infer(call_for(user))
        await service.infer(call_for(0, benchmark=True))
        assert counts() == (0, 3)
        busy[0] = False
        await asyncio.to_thread(until, lambda: counts() == (5, 3))
        busy[0] = True
        monkeypatch.setattr(shadows, "MAX_WAIT_S", 0.01)
        await service.infer(call_for(0))
        await asyncio.to_thread(until, lambda: counts() == (5, 4))

    asyncio.run(scenario())
    assert routes.status().arms[1].score_difference.sum == 5 * (VALUES["b"] - VALUES["a"])


def test_a_processor_is_busy_while_a_models_sessions_all_run(routed, monkeypatch):
    processor = routed("split: a", "a").processor
    assert not processor.is_busy()
    for session in processor._models["a"]._versions.newest.group.sessions:
        monkeypatch.setattr(session, "running", True)
    assert processor.is_busy()


def test_edits_are_followed_in_a_bucket(repository, serve, s3_url, export):
    for model in "ab":
        Publisher(f"{s3_url}/{model}").publish(export(filled(VALUES[model])))
    bucket, prefix = s3_url.removeprefix("s3://").split("/")

    def write(text):
        obstore.put(Bucket(bucket, s3_url).client(), f"{prefix}/r/config.yaml", text.encode())

    write("split: a")
    repository.processor = serve(s3_url).processor
    assert set(repository.ask()) == {"a"}
    write("split: b")
    until(lambda: repository.weights() == {"b": 100})
    write("")
    until(lambda: repository.status().edit_refused)
    assert set(repository.ask()) == {"b"}


def test_an_embedded_processor_splits(repository):
    repository.add("b")
    repository.write("split: b")
    with EmbeddedProcessor(repository.path, device="cpu") as processor:
        answer = processor.predict("r", {"id": [0], "unused": ["x"]})
    assert (answer.served_by, answer["rows"][0, 0]) == ("b", 2)
