import threading

import pytest

from freshrank.processor.loading.builder import Builder
from session_group.errors import DeviceError, UnavailableError
from session_group.group import SessionGroup
from tests.processor.serving import filled, rows, traffic
from tests.support.calls import until
from tests.support.models import echo, save


@pytest.fixture
def hold(monkeypatch):
    """Makes calls of a method wait, where `when` says so, until `go` is set."""
    reached, go = threading.Event(), threading.Event()

    def install(owner, name, when=lambda *_: True):
        real = getattr(owner, name)

        def held(*arguments):
            if when(*arguments):
                reached.set()
                go.wait(60)
            return real(*arguments)

        monkeypatch.setattr(owner, name, held)
        return reached, go

    yield install
    go.set()


def test_an_empty_repository_is_not_ready_until_a_model_arrives(serve, folder, caplog):
    folder.mkdir(parents=True)
    served = serve(folder.parent, wait=False)
    until(lambda: "there is no model in" in served.processor.why_not_ready())
    assert caplog.text.count("NAME/1/model.onnx") == 1
    save(echo(), folder / "1" / "model.onnx")
    until(lambda: served.processor.why_not_ready() is None)


@pytest.mark.parametrize("lone", [False, True])
def test_a_corrupt_model_gives_its_reason_and_loads_once_it_is_replaced(serve, folder, lone):
    path = save(echo(), folder / "1" / "m.onnx")
    path.write_bytes(b"no model")
    served = serve(path if lone else folder)
    assert "m.onnx" in served.processor.why_not_ready()
    with pytest.raises(UnavailableError, match=r"m\.onnx"):
        served.look_up(0)
    save(echo(), path)
    served.reach(1)


def test_a_warm_up_file_that_fails_keeps_the_model_unready(serve, folder, publisher):
    publisher.update(rows({0: 2}))
    (folder / "warmup.json").write_text('{"id": [99]}')
    served = serve(folder)
    assert "warm-up request 1 fails" in served.processor.why_not_ready()
    (folder / "warmup.json").write_text('{"id": [9]}')
    served.reach(2)


def test_it_is_not_ready_while_one_session_is_still_warming(serve, folder, publisher, hold):
    reached, go = hold(SessionGroup, "_warmed_runner", lambda *arguments: arguments[-1] == 1)
    served = serve(folder, "sessions=2", wait=False)
    assert reached.wait(60)
    assert served.processor.why_not_ready() == 'model "m" is loading'
    go.set()
    until(lambda: served.processor.why_not_ready() is None)


def test_it_first_turns_ready_when_every_model_has_loaded_or_failed(serve, folder, publisher, hold):
    save(echo(), folder.with_name("slow") / "1" / "model.onnx")
    save(echo(), folder.with_name("bad") / "1" / "model.onnx").write_bytes(b"no model")
    _, go = hold(Builder, "build", lambda _, name, *rest: name == "slow")
    served = serve(folder.parent, wait=False)
    served.reach(1)
    served.refusal(1, "bad")
    until(lambda: served.processor.why_not_ready() == 'model "slow" is loading')
    go.set()
    until(lambda: served.processor.why_not_ready() is None)


def test_it_stays_ready_through_a_slow_reload_and_a_failed_one(serve, folder, publisher, export, hold):
    served = serve(folder)
    reached, go = hold(Builder, "build")
    with traffic(served.processor.why_not_ready) as reasons:
        publisher.publish(export(filled(2)), full=True)
        assert reached.wait(60)
        assert (served.values(1), served.processor.why_not_ready()) == ([4], None)
        go.set()
        served.reach(2)
        (folder / "3").mkdir()
        (folder / "3" / "model.onnx").write_bytes(b"no model")
        served.refusal(3)
    assert set(reasons) == {None}


def test_a_device_that_fails_at_a_start_is_tried_again_without_a_load_for_each_delta(
    serve, folder, publisher, monkeypatch
):
    for step in range(50):
        publisher.update(rows({0: step}))
    starts = []

    def broken(*_):
        starts.append(None)
        raise DeviceError("the card has fallen off the bus")

    with monkeypatch.context() as patch:
        patch.setattr(SessionGroup, "_warmed_runner", broken)
        served = serve(folder, "sessions=1")
        assert "fallen off the bus" in served.processor.why_not_ready()
        assert len(starts) < 5
    served.reach(51)


def test_the_log_names_the_version_that_serves_and_the_folders_that_do_not(serve, folder, publisher, caplog):
    publisher.update(rows=rows({1: 5}))
    (folder.parent / "scripted" / "1").mkdir(parents=True)
    (folder.parent / "scripted" / "1" / "model.py").touch()
    (folder.parent / "scripted" / "config.pbtxt").write_text('backend: "python"')
    with caplog.at_level("INFO", "freshrank"):
        serve(folder.parent)
        until(lambda: 'model "m" serves version 2' in caplog.messages)
    assert caplog.text.count('folder "scripted" has a config.pbtxt but no ONNX version') == 1
