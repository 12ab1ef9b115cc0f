import pytest

from freshrank import ConflictError, FreshrankError, Publisher
from freshrank.checkpoints.publishing.writer import Writer
from freshrank.checkpoints.reading.history import HOLD
from freshrank.checkpoints.storage.local import LocalStore
from tests.checkpoints.models import assert_holds, compact, opened, ranker, ranker_weights
from tests.checkpoints.test_commands import result, text

ROW = {"user": ([0], [[9] * 4])}


@pytest.fixture
def bad(publisher, tmp_path):
    """An export that has been published as version 2."""
    publisher.publish(path := ranker(tmp_path / "bad.onnx", ranker_weights(1)))
    return path


def test_a_hold_refuses_every_publish_until_it_is_released(publisher, folder, bad, weights):
    assert result("rollback", folder, "--to", 1, "--hold")["version"] == 3
    compact(opened(folder), keep=1)
    assert Publisher(folder).resume() == 3
    for attempt in (
        lambda: publisher.update(ROW),
        lambda: publisher.publish(bad),
        lambda: Publisher(folder).update(ROW),
        lambda: Publisher(folder, parent=1).publish(bad, full=True),
        lambda: text("publish", bad, "--to", folder),
    ):
        with pytest.raises(ConflictError, match=r"on hold.*freshrank release"):
            attempt()
    assert result("rollback", folder, "--to", 1)["version"] == 4
    assert_holds(folder, weights)
    assert result("history", folder)[-1]["held"]
    assert "on hold" in text("history", folder)
    assert [result("release", folder)["released"] for _ in range(2)] == [True, False]
    assert publisher.publish(bad) == 5


def test_a_rollback_that_fails_leaves_no_hold(publisher, folder, monkeypatch):
    with pytest.raises(FreshrankError, match="version 7 is not in"):
        text("rollback", folder, "--to", 7, "--hold")
    create = LocalStore.create
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "create", lambda store, name, parts: name == HOLD and create(store, name, parts))
        with pytest.raises(ConflictError, match="kept arriving"):
            text("rollback", folder, "--to", 1, "--hold")
    assert publisher.update(ROW) == 2


@pytest.mark.parametrize("how", ["export", "full", "rows"])
def test_the_first_version_after_a_rollback_comes_with_a_warning(folder, bad, caplog, how):
    Writer(folder, None).rollback(1)
    restarted = Publisher(folder)
    for _ in range(2):
        restarted.update(ROW) if how == "rows" else restarted.publish(bad, full=how == "full")
    (warning,) = caplog.messages
    assert f"version 4 of {folder} replaces a rollback to version 1" in warning


def test_versions_that_leave_a_rollback_in_force_have_no_warning(folder, export, bad, caplog):
    Publisher(folder).update()
    Publisher(folder).update(ROW)
    Writer(folder, None).rollback(1)
    Publisher(folder).publish(export)
    assert not caplog.messages
