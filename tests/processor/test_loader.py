import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from freshrank.processor.loading import loader, plan_cache
from session_group.errors import ModelError, SettingsError, UnavailableError
from session_group.graph.export import read_export
from session_group.plan import Brief
from tests.support.calls import until
from tests.support.models import echo


@pytest.fixture
def started(monkeypatch):
    processes, start = [], loader._start
    monkeypatch.setattr(loader, "_start", lambda: processes.append(start()) or processes[-1])
    return processes


@pytest.fixture
def planner(tmp_path, started):
    opened = loader.Loader(tmp_path / "cache")
    yield opened
    opened.close()
    assert all(process.poll() is not None for process in started)


def test_one_process_plans_all_that_is_pending_and_exits_when_idle(planner, started, export):
    path = export(echo())
    with ThreadPoolExecutor(3) as pool:
        plans = list(pool.map(lambda name: planner.plan(read_export(path), name, Brief()), "abc"))
    assert ([plan.tables for plan in plans], len(started)) == ([("table",)] * 3, 1)
    until(lambda: started[0].returncode is not None)


def test_plans_are_cached_by_content_and_settings_and_damage_is_a_miss(planner, export, tmp_path):
    read = read_export(path := export(echo()))
    plan = planner.plan(read, "a", Brief())
    with pytest.raises(SettingsError, match="no input matches"):
        planner.plan(read, "a", Brief(shared_inputs=("nothing",)))
    path.write_bytes(b"no model")
    assert planner.plan(read, "a", Brief()) == plan
    (cached,) = (tmp_path / "cache" / "plans").iterdir()
    cached.write_bytes(cached.read_bytes()[:-1] + b"?")
    with pytest.raises(ModelError, match=r"model\.onnx"):
        planner.plan(read, "a", Brief())


def test_the_cache_is_bounded_and_need_not_be_writable(planner, export, tmp_path, monkeypatch):
    monkeypatch.setattr(plan_cache, "_MAX_PLANS", 2)
    for name in "abcd":
        plan = planner.plan(read_export(path := export(echo())), name, Brief())
    assert len(list((tmp_path / "cache" / "plans").iterdir())) == 2
    blocked = plan_cache.PlanCache(path)
    blocked.put("a", Brief(), plan)
    assert blocked.get("a", Brief()) is None


def test_a_plan_is_not_cached_under_the_id_of_files_that_changed(planner, started, export, tmp_path):
    path = export(echo())
    with ThreadPoolExecutor(1) as pool:
        planning = pool.submit(planner.plan, read_export(path), "a", Brief())
        until(lambda: started)[0].send_signal(signal.SIGSTOP)
        export(echo(rows=8))
        started[0].send_signal(signal.SIGCONT)
        planning.result()
    assert plan_cache.PlanCache(tmp_path / "cache").get("a", Brief()) is None


def test_a_load_is_tried_again_when_the_loader_is_killed(planner, started, export):
    with ThreadPoolExecutor(1) as pool:
        planning = pool.submit(planner.plan, read_export(export(echo())), "a", Brief())
        os.kill(until(lambda: started)[0].pid, signal.SIGKILL)
        assert (planning.result().tables, len(started)) == (("table",), 2)


def test_a_loader_that_keeps_dying_is_an_error(planner, started, export):
    with ThreadPoolExecutor(1) as pool:
        planning = pool.submit(planner.plan, read_export(export(echo())), "a", Brief())
        for attempt in range(3):
            until(lambda attempt=attempt: started[attempt:])[0].kill()
        with pytest.raises(ModelError, match="died three times"):
            planning.result()


def test_closing_ends_a_load_in_progress(planner, started, export):
    with ThreadPoolExecutor(1) as pool:
        planning = pool.submit(planner.plan, read_export(export(echo())), "a", Brief())
        until(lambda: started)[0].send_signal(signal.SIGSTOP)
        until(lambda: planner._process)
        planner.close()
        with pytest.raises(UnavailableError):
            planning.result()
