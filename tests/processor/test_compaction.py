"""Compaction runs a server's guards before it prunes, so a server that starts afterwards has a good version."""

import json
import sys
from contextlib import closing

import numpy as np
import pytest
from typer.testing import CliRunner

from freshrank import FreshrankError, Publisher
from freshrank.checkpoints.publishing import compaction
from freshrank.cli import app
from freshrank.config.server import ServerSettings
from freshrank.processor.loading.builder import Builder
from freshrank.processor.loading.loader import Loader
from freshrank.processor.opening import open_newest
from tests.checkpoints.models import opened, run
from tests.processor.serving import FIRST, compact, gain, logarithm, roll_back, rows
from tests.support.models import with_weights


def versions(folder):
    return opened(folder).list().versions


@pytest.mark.parametrize("updates", [29, pytest.param(1100, marks=pytest.mark.full)])
def test_a_publisher_keeps_the_last_good_version_and_warns(serve, folder, export, monkeypatch, caplog, updates):
    if updates < compaction._MIN_COMMITS:
        monkeypatch.setattr(compaction, "_MIN_COMMITS", 8)
    with Publisher(folder, keep_versions=4) as publisher:
        publisher.publish(export(logarithm()))
        publisher.update(rows({0: np.e}))
        publisher.update(weights=gain(-1))
        for step in range(updates):
            publisher.update(rows({1: step + 1}))
    assert versions(folder) == list(range(2, updates + 4))
    assert "keeps version 2, the last good one: it builds on version 3" in caplog.text
    served = serve(folder)
    assert (served.status().version, served.values(0, 1)) == (2, pytest.approx([1, 0]))


def test_the_command_uses_the_keys_warmup_file_and_settings_of_a_server(serve, folder, export):
    """Only the warm-up file reads the row that jumps, and the settings are for a machine with GPUs."""
    publisher, keys = Publisher(folder), [f"sku-{row}" for row in range(64)]
    publisher.publish(export(logarithm()), keys={"id": keys})
    (folder / "warmup.json").write_text('{"id": ["sku-7"]}')
    (folder / "config.yaml").write_text("max_score_drift: 1\ngpus: [3]\nprecision: fp16\ncpusets: 4000-4001")
    for change in ({"sku-8": 1e9}, {"sku-7": 1e9}, {"sku-1": 2}, {"sku-1": 3}):
        publisher.update(rows(change))
    done = CliRunner().invoke(app, ["compact", str(folder), "--keep", "1", "--json"], catch_exceptions=False)
    assert json.loads(done.stdout)["pruned"] == [1]
    assert "warning: the guards refuse version 5" in done.stderr
    assert "max_score_drift is 1" in json.loads(done.stdout)["warning"]
    (folder / "config.yaml").write_text("max_score_drift: 1")
    assert serve(folder).status().version == 2


@pytest.mark.full
@pytest.mark.parametrize("recovery", ["export", "full", "rollback"])
def test_pruning_goes_on_once_the_oldest_kept_version_is_good(serve, folder, export, recovery):
    (publisher := Publisher(folder)).publish(export(logarithm()))
    publisher.publish(export(with_weights(logarithm(), **gain(-1))), full=True)
    publisher.update(rows({0: 2}))
    if recovery == "rollback":
        publisher.resume(roll_back(folder, 1))
    else:
        publisher.publish(export(logarithm()), full=recovery == "full")
    publisher.update(rows({0: np.e}))
    held_back = compact(folder, 3, guards=True)
    assert (held_back.pruned, "refuse version 3" in held_back.warning) == ([], True)
    assert compact(folder, 1, guards=True) == compaction.Compaction([5], [1, 2, 3, 4])
    assert serve(folder).values(0, 1) == pytest.approx([1, 0])


@pytest.mark.full
def test_a_kept_rollback_to_a_refused_version_keeps_the_good_one_behind_it(serve, folder, publisher):
    (folder / "config.yaml").write_text("max_score_drift: 1.5")
    for step in (1, 10):
        publisher.update({"table": (range(16), FIRST + step)})
    roll_back(folder, 2)
    roll_back(folder, 3)
    assert compact(folder, 2, guards=True).pruned == [1]
    assert serve(folder).status().version == 4


@pytest.mark.full
def test_nothing_is_pruned_while_the_settings_cannot_be_read(folder, publisher):
    publisher.update(rows({0: 2}))
    (folder / "config.yaml").write_text("max_score_drfit: 1")
    assert "nothing was pruned: there is no setting" in compact(folder, 1, guards=True).warning
    assert versions(folder) == [1, 2]


def test_nothing_is_pruned_if_the_guards_cannot_run(folder, publisher, monkeypatch):
    publisher.update(rows({0: 2}))
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(FreshrankError, match=r"nothing was pruned.*status 1.*--no-guards"):
        compact(folder, 1, guards=True)
    assert versions(folder) == [1, 2]
    assert compact(folder, 1, guards=False).pruned == [1]


@pytest.mark.full
def test_in_a_bucket_each_version_is_judged_as_if_it_were_the_newest(s3_url, export):
    (publisher := Publisher(s3_url)).publish(export(logarithm()))
    publisher.update(rows({0: 2}))
    publisher.update(rows({0: 3}))
    publisher.update(weights=gain(-1))
    roll_back(s3_url, 2)
    publisher.resume(3)
    publisher.update(rows({0: 4}))
    assert compact(s3_url, 2, guards=True) == compaction.Compaction([2, 3], [1, 4])


def test_a_version_that_is_open_for_inspection_outlives_its_pruning(folder, publisher, plans, tmp_path):
    with (
        closing(Loader(plans)) as loader,
        open_newest(str(folder), None, Builder(loader, {}, ServerSettings(device="cpu")), tmp_path) as newest,
    ):
        publisher.update(rows({0: 2}))
        assert compact(folder, 1).pruned == [1]
        np.testing.assert_equal(run(newest.base.path, {"id": np.arange(2)})["rows"], FIRST[:2])
