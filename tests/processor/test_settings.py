import json
import os
import threading

import numpy as np
import pytest

from freshrank import Publisher
from session_group.backends.runtime import CpuGraph
from tests.processor.serving import rows, traffic
from tests.support.calls import until
from tests.support.models import Net, assert_close, echo, ranker, ranking_request, reference


def write_warmup(path, request):
    path.write_text(json.dumps({name: np.asarray(array).tolist() for name, array in request.items()}))


def test_changed_settings_take_effect_with_no_failed_request(serve, folder, publisher):
    publisher.update(rows({0: 2}))
    served = serve(folder, "max_batch_rows=8")
    with traffic(lambda: served.values(0)) as seen:
        (folder / "config.yaml").write_bytes(b"\xef\xbb\xbfsessions: 3\r\nunknown_ids: Zeros\r\n")
        until(lambda: len(served.status().sessions) == 3)
    assert (served.values(0, 99), served.status().retained, {*map(tuple, seen)}) == ([2, 0], (1, 2), {(2,)})
    served.reach(publisher.update(rows({0: 3})))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("sesions: 3", 'did you mean "sessions"'),
        ("[", "is not YAML"),
        ("label: 2024-13-45", "is not YAML"),
        ("unknown_ids: {di: zeros}", 'matches "di"'),
    ],
)
def test_bad_settings_leave_the_earlier_ones_until_they_are_mended(serve, folder, publisher, text, reason):
    served = serve(folder)
    (folder / "config.yaml").write_text(text)
    until(lambda: reason in served.status().reason)
    served.reach(publisher.update(rows({0: 2})))
    assert served.status().reason.endswith("the earlier settings stay")
    assert (served.status().state, served.status().refusals) == ("ready", ())
    cold = serve(folder)
    assert reason in cold.processor.why_not_ready()
    (folder / "config.yaml").write_text("sessions: 3")
    until(lambda: all(len(each.status().sessions) == 3 and not each.status().reason for each in (served, cold)))


def test_a_warm_up_file_may_come_after_the_settings_that_name_it(serve, folder, publisher):
    served = serve(folder)
    (folder / "config.yaml").write_text("sessions: 3\nwarmup_file: mine.json")
    until(lambda: '"mine.json" is not a file' in served.status().reason)
    write_warmup(folder / "mine.json", {"id": [1, 2]})
    until(lambda: len(served.status().sessions) == 3)


@pytest.mark.parametrize("settings_first", [True, False])
def test_an_export_and_the_warm_up_file_that_fits_it_may_come_in_either_order(serve, folder, export, settings_first):
    (publisher := Publisher(folder)).publish(export(echo()))
    write_warmup(folder / "warmup.json", {"id": [1, 2]})
    served = serve(folder)
    if not settings_first:
        served.refusal(publisher.publish(export(ranker())))
    write_warmup(folder / "warmup.json", ranking_request())
    if settings_first:
        until(lambda: "version 1 does not load with the changed settings" in served.status().reason)
        publisher.publish(export(ranker()))
    served.reach(2)
    until(lambda: served.status().reason == "")


def test_settings_saved_again_unchanged_reload_nothing(serve, folder, publisher):
    (folder / "config.yaml").write_text("sessions: 1")
    write_warmup(folder / "warmup.json", {"id": [1, 2]})
    served = serve(folder)
    (folder / "config.yaml").write_text("# a comment\nsessions: 1")
    served.reach(publisher.update(rows({0: 2})))
    served.reach(publisher.update(rows({0: 3})))
    assert served.status().updates == 3


def test_updates_run_on_their_own_cpus_and_sessions_do_not_inherit_them(serve, folder, publisher):
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two CPUs")

    def cpus(name):
        return [os.sched_getaffinity(thread.native_id) for thread in threading.enumerate() if thread.name == name]

    (folder / "config.yaml").write_text(f"update_cpus: {max(allowed)}")
    served = serve(folder, "sessions=1")
    assert (cpus("update-m"), cpus("session-0")) == ([{max(allowed)}], [allowed])
    (folder / "config.yaml").write_text(f"update_cpus: {min(allowed)}\nshared_inputs: nothing")
    until(lambda: served.status().reason)
    assert cpus("update-m") == [{max(allowed)}]
    (folder / "config.yaml").unlink()
    until(lambda: cpus("update-m") == [allowed])


@pytest.mark.parametrize(("policy", "value"), [("zeros", 0), ("default", 12)])
def test_an_id_outside_its_table_follows_the_policy_in_a_warm_up_request(serve, folder, publisher, policy, value):
    write_warmup(folder / "warmup.json", {"id": [1, 99, -99]})
    assert serve(folder, f"unknown_ids={policy}", "default_row=3").values(1, 99) == [4, value]


def test_a_warm_up_request_may_read_rows_that_deltas_added(serve, folder, publisher):
    publisher.update(rows({20: 5}))
    write_warmup(folder / "warmup.json", {"id": [1, 20]})
    served = serve(folder)
    assert (served.values(20), served.status().refusals) == ([5], ())


@pytest.mark.parametrize(("overrides", "pieces"), [((), 64), (("max_batch_rows=500",), 500)])
def test_batches_of_a_wide_model_fit_the_cache_unless_a_size_is_set(serve, export, monkeypatch, overrides, pieces):
    net = Net()
    wide = net.Relu(net.MatMul(net.input("x", np.float32, "batch", 2), net.weight("up", 2, 2**15)))
    served = serve(export(model := net.model(y=net.ReduceMax(wide, axes=[1]))), *overrides)
    sizes, run = [], CpuGraph.run
    monkeypatch.setattr(CpuGraph, "run", lambda graph, feeds: sizes.append(len(feeds["x"])) or run(graph, feeds))
    request = {"x": np.random.default_rng(0).random((501, 2), np.float32)}
    assert_close(served.ask(request, "model"), reference(model, request))
    assert (max(sizes), sum(sizes)) == (pieces, 501)
