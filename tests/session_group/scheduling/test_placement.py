import pytest

from freshrank.config import server as settings
from session_group import machine
from session_group.errors import SettingsError
from session_group.options import GroupOptions
from session_group.scheduling.placement import Placement, place_sessions

CPUS = tuple(range(16))


def cgroup(root, version, cores):
    quota = round(cores * 100_000) if cores else "max" if version == 2 else -1
    files = {"proc/self/cgroup": "0::/pod/box\n", "sys/fs/cgroup/pod/cpu.max": f"{quota} 100000\n"}
    if version == 1:
        files = {
            "proc/self/cgroup": "4:memory:/x\n3:cpu,cpuacct:/docker/box\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": f"{quota}\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        }
    write(root, files)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("quota", "cores", "gateways"), [(0.5, 1, 0), (2, 2, 0), (6.5, 6, 2), (None, 16, 5)])
def test_gateways_sessions_and_threads_fit_the_quota(tmp_path, monkeypatch, version, quota, cores, gateways):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: CPUS)
    monkeypatch.setattr(settings, "usable_cores", lambda: machine.usable_cores(tmp_path))
    cgroup(tmp_path, version, quota)
    assert (machine.usable_cores(tmp_path), settings.ServerSettings().gateway_count) == (cores, gateways)
    placements = place_sessions(GroupOptions(cores=cores - gateways), CPUS)
    assert sum(placement.threads for placement in placements) + gateways == cores


def test_free_memory_is_the_least_of_the_machines_and_the_cgroups(tmp_path):
    write(tmp_path, {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n", "proc/self/cgroup": "0::/\n"})
    assert machine.free_memory_bytes(tmp_path) == 8000 * 1024
    limits = {"memory.max": "5000", "memory.current": "4000", "memory.stat": "anon 3500\ninactive_file 500\n"}
    write(tmp_path / "sys/fs/cgroup", limits)
    assert machine.free_memory_bytes(tmp_path) == 1500


@pytest.mark.parametrize(
    ("options", "placements"),
    [
        ({"cpusets": ((0, 1), (2,))}, [Placement(2, (0, 1), None), Placement(1, (2,), None)]),
        ({"cpusets": ((0, 1, 2, 3),), "sessions": 2}, [Placement(2, (0, 1, 2, 3), None)] * 2),
        ({"threads": 4}, [Placement(4, (), None)] * 2),
        ({"backend": "cuda"}, [Placement(1, (), 0)]),
        (
            {"backend": "cuda", "gpus": (1, 3), "sessions": 3},
            [Placement(1, (), 1), Placement(1, (), 3), Placement(1, (), 1)],
        ),
    ],
)
def test_placements(options, placements):
    assert list(place_sessions(GroupOptions(cores=8, **options), CPUS)) == placements


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cpusets": ((99,),)}, "CPU 99 is not among"), ({"cpusets": ((0,), (1,)), "sessions": 1}, "too few")],
)
def test_seats_that_cannot_be_had(options, message):
    with pytest.raises(SettingsError, match=message):
        place_sessions(GroupOptions(**options), CPUS)
