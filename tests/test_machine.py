import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support import tiny
from threadpoolctl import threadpool_info, threadpool_limits

from treadle import LLM
from treadle.backends import packing
from treadle.backends.cpu import jit
from treadle.cli import info
from treadle.cli.main import main
from treadle.util import address_space, machine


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
    home = str(Path(machine.__file__).parents[2])
    for ours, theirs in [(["", "lib", home], ["lib", home]), ([home, "lib"], [home, "lib"])]:
        monkeypatch.setattr(sys, "path", ours)
        assert machine.child_environment()["PYTHONPATH"].split(os.pathsep) == theirs


def test_a_childs_own_child_keeps_the_whole_path(tmp_path):
    """As when a worker starts a compiler. It has no script's folder at the front to drop."""
    code = "from treadle.util import machine; print(machine.child_environment()['PYTHONPATH'])"
    variables = machine.child_environment()
    variables["PYTHONPATH"] = str(tmp_path) + os.pathsep + variables["PYTHONPATH"]
    paths = subprocess.check_output([sys.executable, "-P", "-c", code], env=variables, text=True)
    assert paths.split(os.pathsep)[0] == str(tmp_path)


_UNDER_A_LIMIT = """
import resource, sys, psutil, treadle.llm, treadle.backends.cpu.backend
kind, field, room = sys.argv[2:]
limit = getattr(psutil.Process().memory_info(), field) + int(room)
resource.setrlimit(getattr(resource, kind), (limit, limit))
try:
    llm = treadle.LLM(sys.argv[1], device="cpu", threads=16)
    print(len(llm.generate([1], max_tokens=3).tokens), "tokens")
except treadle.TreadleError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these")
@pytest.mark.parametrize(
    ("kind", "field", "room", "outcome"),
    [
        ("RLIMIT_AS", "vms", 1_500_000_000, "3 tokens"),
        ("RLIMIT_DATA", "data", 1_500_000_000, "3 tokens"),
        ("RLIMIT_AS", "vms", 150_000_000, "ulimit -v"),
    ],
)
def test_the_cache_shrinks_to_a_limit_on_reserved_memory(folder, kind, field, room, outcome):
    tiny.edit_json(folder / "config.json", max_position_embeddings=2**20)  # a cache of many GB
    command = [sys.executable, "-c", _UNDER_A_LIMIT, folder, kind, field, str(room)]
    assert outcome in subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has it")
def test_strict_overcommit_limits_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(address_space, "PROC", tmp_path)
    (tmp_path / "meminfo").write_text("CommitLimit: 9000000 kB\nCommitted_AS: 8000000 kB\nX: 0\n")
    (mode := tmp_path / "sys/vm/overcommit_memory").parent.mkdir(parents=True)
    mode.write_text("2\n")
    assert 0 < machine.free_memory() < 1_024_000_000
    mode.write_text("0\n")
    assert address_space.free_bytes(1) > 1_024_000_000


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_threads_bound_blas_under_the_reference_back_end(monkeypatch):
    seen = []
    monkeypatch.setattr(info, "run", lambda _: seen.append(blas_threads()))
    with threadpool_limits(2):
        assert main(["info", "--device", "reference", "--threads", "1"]) == 0
        assert (seen, blas_threads()) == ([{1}], {2})


def test_a_lower_limit_on_blas_is_kept():
    with threadpool_limits(1), machine.limit_blas(2):
        assert blas_threads() == {1}


def test_one_thread_loads_with_one_reader_and_one_compiler(tiny_folder, monkeypatch):
    sizes, compile_kernels = [], jit.compile_kernels

    def pool(size):
        sizes.append(size)
        return ThreadPoolExecutor(size)

    def compiled(specs, isa, cores):
        sizes.append(cores)
        return compile_kernels(specs, isa, cores)

    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    monkeypatch.setattr(packing, "ThreadPoolExecutor", pool)
    monkeypatch.setattr(jit, "compile_kernels", compiled)
    LLM(tiny_folder, device="cpu", threads=1).close()
    assert len(sizes) > 1 and set(sizes) == {1}
