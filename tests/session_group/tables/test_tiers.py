import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from session_group.delta import Delta, Rows
from session_group.errors import CapacityError, SettingsError
from session_group.tables.tiers import Demand, place_tables
from tests.support.calls import call
from tests.support.host_device import Machine
from tests.support.models import assert_close, echo, ranker, ranking_request, with_weights

MB = 10**6
TABLES = {"cold": Demand(100_000, 84, 1), "hot": Demand(100_000, 84, 100), "tiny": Demand(100, 84, 1)}


def tiers(tables=TABLES, ram=100 * MB, gpu=None, disk=True):
    return {name: home.tier for name, home in place_tables(tables, ram, gpu, has_disk=disk).items()}


def test_the_most_read_bytes_get_the_fastest_memory():
    assert tiers() == {"cold": "ram", "hot": "ram", "tiny": "ram"}
    assert tiers(ram=14 * MB) == {"cold": "disk", "hot": "ram", "tiny": "ram"}
    assert tiers(gpu=11 * MB) == {"cold": "ram", "hot": "gpu", "tiny": "gpu"}
    assert tiers(ram=MB, gpu=11 * MB) == {"cold": "disk", "hot": "gpu", "tiny": "gpu"}


def test_a_setting_comes_before_the_budgets_order():
    chosen = TABLES | {"cold": TABLES["cold"]._replace(tier="ram"), "tiny": TABLES["tiny"]._replace(tier="disk")}
    assert tiers(chosen, ram=14 * MB) == {"cold": "ram", "hot": "disk", "tiny": "disk"}


def test_a_model_that_does_not_fit_says_what_it_needs_and_what_to_set():
    with pytest.raises(CapacityError, match=r"22703392 bytes are needed, and 1000000 are free.*--state-dir"):
        tiers(ram=MB, disk=False)
    with pytest.raises(CapacityError, match=r"8400000 bytes of GPU memory.*gpu_memory_budget_bytes"):
        tiers({"a": Demand(100_000, 84, 1, "gpu")}, gpu=MB)
    with pytest.raises(SettingsError, match="--state-dir"):
        tiers({"a": Demand(1, 4, 1, "disk")}, disk=False)
    with pytest.raises(SettingsError, match="on the CPU"):
        tiers({"a": Demand(1, 4, 1, "gpu")})


@pytest.mark.parametrize("machine", [None, Machine], ids=["cpu", "cuda"])
def test_answers_are_the_same_on_every_tier_before_and_after_deltas(serve, tmp_path, machine):
    request = ranking_request(candidates=30)
    delta = Delta({"item": Rows(np.array([*range(0, 80, 2), 70_000]), np.ones((41, 8), np.float32), 70_001)})
    answers = []
    for tier in ("ram", "disk", *["gpu"] * bool(machine)):
        group = serve(ranker(), machine and machine(), table_tiers={"*": tier}, state_dir=tmp_path / "state")
        assert {table.home.tier for table in group.tables.values()} == {tier}
        group.apply(2, 1, delta)
        answers.append([call(group.submit, request, version=number) for number in (1, 2)])
    for before, after in answers[1:]:
        assert_close(before, answers[0][0], 0)
        assert_close(after, answers[0][1], 0)
    assert not list((tmp_path / "state").iterdir())


def test_a_table_four_times_the_budget_serves_and_takes_deltas_inside_it(serve, tmp_path):
    rows, budget = 250_000, 8 * MB
    group = serve(echo(rows, 32), memory_budget_bytes=budget, state_dir=tmp_path)
    for number in range(2, 30):
        ids = np.arange(number, rows, 25)
        group.apply(number, number - 1, Delta({"table": Rows(ids, np.full((len(ids), 32), number, np.float32), rows)}))
        group.retain(())
    assert call(group.submit, {"id": np.array([1, 5, 29 + 25])})["rows"][:, 0].tolist() == [32, 5, 29]
    assert group.table_sizes()["table"][1] == 4 * budget
    assert group.table_bytes <= budget


def test_a_full_disk_refuses_the_delta_and_the_old_version_serves(serve, tmp_path, monkeypatch):
    group = serve(echo(), table_tiers={"*": "disk"}, state_dir=tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(CapacityError, match=r"bytes are needed in .*, and 0 are free"):
        group.apply(2, 1, Delta({"table": Rows(np.array([3]), np.ones((1, 4), np.float32), 200_000)}))
    assert call(group.submit, {"id": np.array([3])})["rows"][0, 0] == 12


def test_every_finite_fp16_value_is_read_back_exactly(serve):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    table = values[np.isfinite(values)].reshape(-1, 8)
    group = serve(with_weights(echo(len(table), 8), table=table), table_precision="fp16")
    assert group.plan.lowering.tables == {"table": "fp16"}
    np.testing.assert_array_equal(call(group.submit, {"id": np.arange(len(table))})["rows"], table)
