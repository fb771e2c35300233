import os
import sys
from pathlib import Path

import psutil
import pytest

from treadle import machine


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100", "a/cpu.max": "50 100", "a/memory.max": "LIMIT"}),
        (
            "3:cpu,cpuacct:/a\n2:memory:/a",
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100",
                "cpu/a/cpu.cfs_quota_us": "100",
                "cpu/a/cpu.cfs_period_us": "100",
                "memory/a/memory.limit_in_bytes": "LIMIT",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_control_groups_limit_cores_and_memory(tmp_path, monkeypatch, membership, files):
    limit = psutil.Process().memory_info().rss + 10**8
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content.replace("LIMIT", str(limit)))
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    assert machine.usable_cores() == 1
    assert machine.free_memory() == pytest.approx(10**8, rel=0.2)


def test_a_system_with_no_control_groups_and_no_affinity(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUPS", tmp_path / "none")
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "none")
    monkeypatch.delattr(psutil.Process, "cpu_affinity", raising=False)
    assert machine.usable_cores() > 0 and machine.free_memory() > 0


def test_a_child_looks_for_modules_in_the_parents_order(monkeypatch):
    home = str(Path(machine.__file__).parents[1])
    for ours, theirs in [(["", "lib", home], ["lib", home]), ([home, "lib"], [home, "lib"])]:
        monkeypatch.setattr(sys, "path", ours)
        assert machine.child_environment()["PYTHONPATH"].split(os.pathsep) == theirs
