"""The manual names every metric that there is."""

from pathlib import Path

from freshrank.telemetry.metrics import Metrics

MANUAL = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()


class NoModels:
    def status(self):
        return []

    route_status = status


def test_every_metric_is_in_the_manual():
    names = [family.name + "_total" * (family.type == "counter") for family in Metrics(NoModels()).collect()]
    assert len(names) > 10
    assert [name for name in names if f"`{name.removeprefix('freshrank_')}`" not in MANUAL] == []
