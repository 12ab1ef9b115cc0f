"""What a sweep measures, keeps and chooses, with rates that the test dictates in place of runs."""

import csv
import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

from freshrank import Publisher
from freshrank.config.model import parse_config, parse_overrides
from freshrank.loadgen.isolated import OutOfTimeError
from freshrank.loadgen.report import result as facts
from freshrank.loadgen.spec import Spec
from freshrank.loadgen.sweep.folder import claim_folder
from freshrank.loadgen.sweep.run import Plan, run_sweep
from freshrank.loadgen.sweep.table import summary
from session_group.errors import SettingsError


def result_at(rate, spec):
    return facts.Result(
        valid=True,
        reasons=(),
        notes=(),
        scenario="server",
        qps=rate,
        target_qps=rate,
        candidates_per_s=8 * rate,
        per_unit=None,
        latency_ms=facts.Latency(1, 1, 2, 3, 4, 5),
        latency_bound_ms=10,
        stages_ms={},
        duration_s=1,
        requests=facts.Requests(1, 1, 0, 0),
        search=(facts.Trial(rate, True, 4), facts.Trial(2 * rate, False, 900)),
        accuracy=None,
        audits=(),
        freshness=None,
        generator=facts.GeneratorLoad(1, 0.1, False),
        samples=facts.SampleFacts("generated", 1, 1, 8, None, None),
        model=facts.ModelFacts("<i>ctr", None),
        loadgen=facts.LoadGenFacts("", {}, ""),
        hardware=facts.Hardware("cpu", 1, None, 1, (), ""),
        settings=spec,
        freshrank_version="",
    )


@pytest.fixture
def sweep(folder, tmp_path):
    """`rates` has, for each count of sessions (None for the defaults), a rate or an exception for each seed."""

    def run(rates, out=tmp_path / "out", overrides=(), **fields):
        def measure(spec, limit_s, progress):
            sessions = parse_overrides(spec.overrides).get("sessions")
            run.measured.append((sessions, spec.seed))
            if isinstance(rate := rates[sessions][spec.seed], BaseException):
                raise rate
            return result_at(rate, spec)

        run.measured = []
        axes = fields.pop("axes", {"sessions": [count for count in rates if count]})
        return run_sweep(Plan(Spec(target=str(folder), overrides=overrides), axes, out, **fields), print, measure)

    return run


def test_the_median_wins_over_one_lucky_study(sweep, folder):
    before = (folder / "config.yaml").read_bytes()
    rates = {1: [900, 100, 110], 2: [200, 220, 210, 205], None: {3: 100}}
    best = sweep(rates, best=True, overrides=("max_queue_s=2",)).best
    assert (best.point, best.median_qps, best.confirmed, best.speedup) == ({"sessions": 2}, 210, True, 2.05)
    assert sweep.measured[-2:] == [(2, 3), (None, 3)]
    written = Path(best.config).read_bytes()
    assert parse_config(written, "") == {"shared_inputs": ["user_id", "history"], "sessions": 2, "max_queue_s": 2}
    assert written.startswith(b"# ours\n")
    assert (folder / "config.yaml").read_bytes() == before


def test_a_choice_that_loses_to_the_defaults_is_not_confirmed(sweep):
    found = sweep({1: [300, 90], None: {1: 100}}, best=True, studies=1)
    assert not found.best.confirmed
    assert "Keep the defaults" in summary(found)


def test_nothing_is_chosen_from_failures(sweep, tmp_path):
    assert sweep({1: [SettingsError("no")]}, best=True, studies=1).best is None
    assert not (tmp_path / "out" / "config.yaml").exists()


def test_an_edited_config_is_never_overwritten(sweep, folder):
    rates = {1: [1, 1], None: {1: 1}}
    sweep(rates, best=True, studies=1)
    config = Path(sweep(rates, best=True, studies=1).best.config)
    config.write_text("sessions: 7\n")
    with pytest.raises(SettingsError, match="not as a sweep left it"):
        sweep(rates, best=True)
    assert (config.read_text(), sweep.measured) == ("sessions: 7\n", [])
    with pytest.raises(SettingsError, match="the model's own folder"):
        sweep(rates, out=folder, best=True)


def test_an_interrupted_sweep_resumes(sweep, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        sweep({1: [10], 2: [SettingsError("no")], 3: [KeyboardInterrupt()]})
    assert len(json.loads((tmp_path / "out" / "sweep.json").read_bytes())["records"]) == 2
    rates = {1: [11], 2: [20], 3: [30]}
    found = sweep(rates)
    assert (sweep.measured, found.resumed, [one.rate for one in found.records]) == ([(3, 0)], 2, [10, 0, 30])
    assert [one.rate for one in sweep(rates, retry_failed=True).records] == [10, 20, 30]


def test_results_outlive_a_delta_but_not_other_changes(sweep, folder, tmp_path):
    sweep({1: [10]})
    with Publisher(folder) as publisher:
        publisher.update(rows={"item": (np.array([1]), np.ones((1, 8), np.float32))})
    assert sweep({1: [10]}).resumed == 1
    assert sweep({1: [10]}, overrides=("batching=false",)).resumed == 0
    (folder / "config.yaml").write_text("threads: 1\n")
    assert sweep({1: [10]}).resumed == 0
    for path in (tmp_path / "out" / "points").iterdir():
        path.write_bytes(path.read_bytes()[:50])
    assert sweep({1: [10]}).resumed == 0


def test_a_run_that_the_budget_cuts_short_is_left_for_later(sweep):
    found = sweep({1: [10], 2: [OutOfTimeError()]}, budget_s=600)
    assert [one.point for one in found.records] == [{"sessions": 1}]
    assert "ran out with 1 of 2 runs left" in found.notes[0]
    assert len(sweep({1: [10], 2: [20]}, budget_s=1e-9).records) == 1
    assert sweep.measured == []


def test_text_stays_text_in_the_reports(sweep, tmp_path):
    found = sweep({1: [10], 2: [SettingsError("=1+1;@A1 <script>\n\x1b[2J")]})
    with (tmp_path / "out" / "sweep.csv").open(encoding="utf-8-sig", newline="") as file:
        good, bad = csv.DictReader(file)
    assert (good["sessions"], good["state"], float(good["rate"])) == ("1", "valid", 10)
    assert bad["why"].startswith("'=1+1;'@A1")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not any(text in page for text in ("<script", "<i>", "src=", "href="))
    assert page.count("<circle") == 2
    assert "\x1b" not in summary(found)
    assert msgspec.json.decode((tmp_path / "out" / "sweep.json").read_bytes(), type=type(found)) == found


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"axes": {}}, "nothing to vary"),
        ({"axes": {"qps": [5]}, "best": True}, "leave qps out"),
        ({"axes": {"candidates": ["1", "2"]}, "best": True}, "one value of candidates"),
        ({"overrides": ("sessions=4",)}, "also fixed by --set"),
        ({"studies": 0}, "from 1 to 25"),
        ({"budget_s": float("nan")}, "above 0"),
    ],
)
def test_a_senseless_sweep_does_not_start(sweep, tmp_path, fields, message):
    with pytest.raises(SettingsError, match=message):
        sweep({1: [10]}, **fields)
    assert not (tmp_path / "out").exists()


def test_a_folder_in_use_is_refused(sweep, tmp_path):
    with claim_folder(tmp_path / "out", None), pytest.raises(SettingsError, match="another sweep"):
        sweep({1: [10]})
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(SettingsError, match="no sweep wrote"):
        sweep({1: [10]}, out=tmp_path)
