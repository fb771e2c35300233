"""Models on several real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import packed
import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import changes, ranks, tiny

from treadle import LLM, Sampling, TreadleError
from treadle.backends import ScheduledChunk
from treadle.formats.hub import locate
from treadle.load import torchrun
from treadle.load.plan import LoadPlan
from treadle.measure.speed import Benchmark
from treadle.measure.synthetic import synthetic_checkpoint
from treadle.options import LoadOptions
from treadle.parallel import backend, worker, worker_pool
from treadle.parallel.channel import Channel
from treadle.runtime import load_backend

SAMPLING = Sampling(temperature=1, seed=3, ignore_eos=True)
PROMPTS = [tiny.some_tokens(n, seed=n) for n in (150, 7, 40)]
FORMATS = {"float": None, "grouped": None, "exl2": packed.exl2, "exl3": packed.exl3}
SMALL = {"device": "cpu", "chunk_size": 96, "cache_size": 1024, "threads": 1}


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def workers():
    return [p for p in psutil.Process().children() if "treadle.parallel.worker" in p.cmdline()]


def results_of(model, **options):
    """The results of a batch, of a prompt that hits the prefix cache, and of a session's forks."""
    with LLM(model, **SMALL | options) as llm:
        batch = llm.generate(PROMPTS, SAMPLING, max_tokens=5)
        later = llm.generate([*PROMPTS[0], *batch[0].tokens, 1], SAMPLING, max_tokens=3)
        assert later.cached_tokens >= 150
        session = llm.session().feed(PROMPTS[2])
        logits = [session.fork().feed([token]).logits.tobytes() for token in (1, 2)]
    assert not workers()
    return [result.tokens for result in (*batch, later)], logits


FIRST_CASE, *OTHER_CASES = product(ranks.KINDS, FORMATS)


@pytest.mark.parametrize(("kind", "format"), [FIRST_CASE, *(exhaustive(*c) for c in OTHER_CASES)])
def test_processes_give_the_bits_of_one(kind, format, tmp_path, monkeypatch):
    """Each kind, and each format, meets each communicator with two ranks and with three."""
    case = ([*ranks.KINDS].index(kind) + [*FORMATS].index(format)) % 4
    monkeypatch.setenv("TREADLE_LINK", ("gloo", "memory")[case // 2])
    model = ranks.write_model(tmp_path, kind, FORMATS[format])
    options = {"quant": "q4" if format == "grouped" else None, "cache_bits": (6, 4)}
    split = ("3,2", "2,3,1")[case % 2]
    divided = results_of(model, tensor_parallel=True, gpu_split=split, **options)
    assert divided == results_of(model, **options)


@pytest.mark.exhaustive
def test_windows_adapters_and_a_draft_model_give_the_bits_of_one(tmp_path):
    """The last rank's share is so small that it gets nothing."""
    model, folder = ranks.families.model_of("gemma2"), tmp_path / "my modèle"
    model.save_pretrained(folder)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(tmp_path / "my adapter")
    options = {"lora": tmp_path / "my adapter", "draft": folder}
    divided = results_of(folder, tensor_parallel=True, gpu_split="9,5,0.4", **options)
    assert divided == results_of(folder, **options)


def test_a_layer_split_gives_the_bits_of_one(tmp_path):
    model = ranks.write_model(tmp_path, "hybrid")
    assert results_of(model, gpu_split=[0.1, 1]) == results_of(model)


def test_sessions_move_between_placements(tmp_path):
    model, path = ranks.write_model(tmp_path, "hybrid"), tmp_path / "session"
    options = SMALL | {"prefix_cache": 0}
    with LLM(model, tensor_parallel=2, **options) as two, LLM(model, **options) as one:
        two.session().feed(PROMPTS[0]).save(path)
        same, other = (
            llm.session(path).feed([5]).generate(SAMPLING, max_tokens=9) for llm in (two, one)
        )
        assert (
            same.tokens
            == other.tokens
            == one.generate([*PROMPTS[0], 5], SAMPLING, max_tokens=9).tokens
        )
        assert same.cached_tokens >= 150


def test_rope_positions_and_visible_ends_reach_the_workers(tiny_folder):
    plain = ScheduledChunk(PROMPTS[1], 0, [[0], []], 7)
    chunks = [
        plain,
        plain._replace(rope_positions=np.array([0, 1, 1, 1, 9, 10, 40])),
        plain._replace(visible_ends=[1, 4, 4, 4, 7, 7, 7], input_rows=np.ones((7, 3), "f4")),
    ]

    def logits(**options):
        with closing(load_backend(LoadPlan(tiny_folder, LoadOptions(**SMALL, **options)))) as own:
            return [own.step([chunk]).tobytes() for chunk in chunks]

    expected = logits()
    assert len(set(expected)) == len(chunks)
    assert logits(tensor_parallel=2) == expected


def test_a_batch_reaches_a_workers_back_end_intact():
    rows = np.random.default_rng(0).standard_normal((3, 200_000), np.float32)  # several reads
    rows[0, :3] = np.nan, -0.0, 1e-45
    batch = [
        ScheduledChunk([5, 6, 7], 2, [[1], []], 1, 2, 3, 1, range(4, 7), [5, 5, 5], rows, [4, 5]),
        ScheduledChunk([np.int32(8)], 0, [[0], []], 0),
        ScheduledChunk([9, 9], 0, [[2], []], 2, input_rows=rows[1:, ::1000]),
    ]
    received = []
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(Channel(socket.create_connection(listener.getsockname()))) as leader,
        closing(Channel(listener.accept()[0])) as follower,
        ThreadPoolExecutor(1) as pool,
    ):
        call = pool.submit(follower.receive)
        leader.send("step", batch)
        worker.execute(SimpleNamespace(step=received.extend), call.result())
    assert received[0]._replace(input_rows=None) == batch[0]._replace(
        rope_positions=[4, 5, 6], input_rows=None
    )
    assert received[1] == batch[1]._replace(snapshots=[])
    for ours, sent in (received[0].input_rows, rows), (received[2].input_rows, rows[1:, ::1000]):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())


def test_ranks_can_be_timed_over_a_random_cache(tiny_folder):
    plan = LoadPlan(tiny_folder, LoadOptions(tensor_parallel=2, **SMALL))
    with closing(Benchmark(plan, decode_tokens=2)) as benchmark:
        rate = benchmark.decode(cached=200, batch=2)
    assert (rate.context, rate.batch) == (200, 2) and not workers()


def test_a_warm_up_reaches_all_ranks_and_may_outlast_the_timeout(tiny_folder, monkeypatch):
    """The worker is idle meanwhile, which counts as stalled."""
    monkeypatch.setenv("TREADLE_PATIENCE", "1")
    with closing(
        load_backend(LoadPlan(tiny_folder, LoadOptions(tensor_parallel=2, **SMALL)))
    ) as two:
        sent, send = [], two._pool.send
        monkeypatch.setattr(two._pool, "send", lambda *call: (sent.append(call), send(*call)))
        monkeypatch.setattr(two._shard, "warmup", lambda: time.sleep(1.5))
        two.warmup()
        assert sent == [(1, "warmup")] and two.is_intact


slow_without_a_gpu = pytest.param if torch.cuda.is_available() else exhaustive


@pytest.mark.parametrize(
    ("kind", "options", "communicator"),
    [
        slow_without_a_gpu("dense", {"tensor_parallel": 2}, "gloo"),
        slow_without_a_gpu("experts", {"tensor_parallel": True, "gpu_split": "3,2"}, "memory"),
        slow_without_a_gpu("experts", {"offload": True}, "memory"),
        ("experts", {"tensor_parallel": 2}, "nccl"),
    ],
)
def test_gpus_agree_with_the_reference(kind, options, communicator, tmp_path, monkeypatch):
    """In Triton's interpreter, or on real GPUs. Ranks share one if the communicator is named."""
    if communicator == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    monkeypatch.setenv("TREADLE_LINK", communicator)
    family = {"dense": "qwen3", "experts": "mixtral"}[kind]
    ranks.families.model_of(family, num_hidden_layers=1).save_pretrained(tmp_path)
    small = {"cache_size": 256, "chunk_size": 16, "max_batch": 4}
    if "offload" in options:
        whole = LoadPlan(tmp_path, LoadOptions(device="cuda", **small)).needed_bytes
        options = options | {"gpu_split": [(whole - 300_000) / 2**30]}
    prompts, sampling = [p[:4] for p in PROMPTS], Sampling(temperature=0, logprobs=0)
    with (
        LLM(tmp_path, device="cuda", **small, **options) as llm,
        LLM(tmp_path, device="reference") as judge,
    ):
        assert len(workers()) == 1
        ours, theirs = (each.generate(prompts, sampling, max_tokens=2) for each in (llm, judge))
    assert [r.tokens for r in ours] == [r.tokens for r in theirs]
    scores = [[[p.chosen for p in r.logprobs] for r in results] for results in (ours, theirs)]
    np.testing.assert_allclose(*scores, atol=0.02)


@pytest.mark.parametrize(
    ("communicator", "count", "number", "message"),
    [
        ("memory", 3, signal.SIGKILL, "rank [12] has died"),
        ("memory", 3, signal.SIGSTOP, "rank [12] has not been heard from"),
        exhaustive("gloo", 2, signal.SIGKILL, "rank 1 has died"),
        exhaustive("gloo", 2, signal.SIGSTOP, "rank 1 has not been heard from"),
    ],
)
def test_a_lost_worker_is_an_error(tiny_folder, monkeypatch, communicator, count, number, message):
    monkeypatch.setenv("TREADLE_LINK", communicator)
    monkeypatch.setenv("TREADLE_PATIENCE", "4" if communicator == "gloo" else "2")
    with LLM(tiny_folder, tensor_parallel=count, **SMALL) as llm:
        processes = [psutil.Process(), *workers()]
        own = (each for process in processes for each in process.net_connections())
        assert {each.laddr.ip for each in own if each.status == "LISTEN"} <= {"127.0.0.1"}
        with pytest.raises(TreadleError, match=message):
            for index, _ in enumerate(llm.stream([1], SAMPLING, max_tokens=1000)):
                if index == 2:
                    processes[1].send_signal(number)
        assert not workers() and not llm.status().is_healthy
        with pytest.raises(TreadleError, match=message):
            llm.generate([1], max_tokens=1)


def test_ranks_that_wait_for_each_other_are_an_error(tiny_folder, monkeypatch):
    monkeypatch.setenv("TREADLE_PATIENCE", "2")
    with LLM(tiny_folder, tensor_parallel=2, **SMALL) as llm:
        monkeypatch.setattr(tiny.backend_of(llm)._pool, "broadcast", lambda *_: None)
        with pytest.raises(TreadleError, match="no rank has got any further"):
            llm.generate([1], max_tokens=1)
        assert not workers()


@pytest.mark.parametrize("step", ["connect", "load_shard"])
def test_a_worker_lost_while_loading_stops_the_leader_at_once(tiny_folder, monkeypatch, step):
    original, finished = getattr(backend, step), []

    def lose_the_worker(*arguments):
        workers()[0].kill()
        time.sleep(0.3 if step == "load_shard" else 60)  # as NCCL would wait
        finished.append(original(*arguments))

    monkeypatch.setenv("TREADLE_PATIENCE", "5")
    monkeypatch.setattr(backend, step, lose_the_worker)
    with pytest.raises(TreadleError, match="rank 1 has died"):
        LLM(tiny_folder, tensor_parallel=2, **SMALL)
    assert not finished and not workers()


def test_a_worker_that_cannot_load_says_why(folder):
    plan = LoadPlan(folder, LoadOptions(tensor_parallel=2, **SMALL))
    (folder / "config.json").write_text("{")
    with pytest.raises(TreadleError, match=r"rank 1 failed: .*config\.json"):
        load_backend(plan)
    assert not workers()


def test_under_torchrun_a_failed_rank_and_a_second_model_are_refused(tiny_folder, monkeypatch):
    store, options = torch.distributed.HashStore(), LoadOptions(tensor_parallel=True, **SMALL)
    monkeypatch.setattr(torchrun, "store", lambda: store)
    for name, value in {"TORCHELASTIC_RUN_ID": "x", "RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TreadleError):
        worker.follow_torchrun(tiny_folder / "absent", options)
    with pytest.raises(TreadleError, match="rank 1 failed: there is no model"):
        LoadPlan(tiny_folder, options)
    torchrun.post("rendezvous", [])
    with (
        closing(worker_pool.WorkerPool(2)) as second,
        pytest.raises(TreadleError, match="for one model"),
    ):
        second.adopt_torchrun()


@pytest.fixture
def leader(tiny_folder, monkeypatch):
    """A program that has loaded a model on two ranks, and generates once it is sent a line."""
    monkeypatch.setenv("TREADLE_PATIENCE", "2")
    code = "import sys, treadle; llm = treadle.LLM(sys.argv[1], device='cpu', tensor_parallel=2)"
    code += "; print(); input(); llm.generate([1], max_tokens=1)"
    command = [sys.executable, "-uc", code, tiny_folder]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process


def test_workers_end_with_a_leader_that_is_killed(leader):
    [follower] = leader.children()
    leader.kill()
    for _ in range(300):
        if not follower.is_running() or follower.status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.1)
    pytest.fail("the worker is still there")


def test_ranks_that_were_all_suspended_go_on(leader):
    """As in a container that is paused."""
    processes = [leader, *leader.children()]
    for process in processes:
        process.suspend()
    time.sleep(2.2)
    for process in processes:
        process.resume()
        time.sleep(0.1)
    leader.communicate(b"\n")
    assert leader.returncode == 0


def test_a_model_with_no_files_is_refused():
    with pytest.raises(TreadleError, match="name a file"):
        LLM(synthetic_checkpoint("smollm2-135m"), tensor_parallel=2, **SMALL)


@pytest.mark.exhaustive
def test_the_example_runs():
    script = Path(__file__).parents[1] / "examples" / "several_devices.py"
    flags = ["-m", tiny.SMOL, "--device", "cpu", "--max-tokens", "5"]
    output = subprocess.run(
        [sys.executable, script, *flags], capture_output=True, text=True, check=True
    )
    assert output.stdout.count("tokens/s") == 2


@pytest.fixture
def hosts():
    """Two network namespaces, with a cable between them."""
    names = [f"treadle{os.getpid()}{end}" for end in "ab"]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("this needs root and iproute2")
        ip(f"link add wire netns {names[0]} type veth peer wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.0.0.{number}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]


def torchrun_on(hosts, stack, *program):
    """Start a program on each host, as one rank of a run."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2"]
    launcher += ["--master-addr", "10.0.0.1", "--node-rank"]
    processes = []
    for rank, host in enumerate(hosts):
        process = subprocess.Popen(
            [*host, *launcher, str(rank), *program],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(stack.enter_context(process))
        stack.callback(process.terminate)
    return processes


_WITH_OWN_COPY = """
import os, sys, treadle
folder = sys.argv[1 + int(os.environ["RANK"])]
with treadle.LLM(folder, device="cpu", tensor_parallel=True, threads=1) as llm:
    print(llm.generate([1], treadle.Sampling(temperature=0), max_tokens=4).tokens)
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("differs", [False, True])
def test_two_hosts_must_have_the_same_bytes(hosts, tiny_folder, tmp_path, differs):
    copy = shutil.copytree(tiny_folder, tmp_path / "copy")
    if differs:
        changes.replace(path := copy / "model.safetensors", changes.late_change(path))
    (script := tmp_path / "script.py").write_text(_WITH_OWN_COPY)
    with ExitStack() as stack:
        processes = torchrun_on(hosts, stack, script, tiny_folder, copy)
        (out, errors), _ = [process.communicate() for process in processes]
    if differs:
        assert "rank 1 has another model" in errors and not out
        return
    with LLM(tiny_folder, **SMALL) as llm:
        assert out == f"{llm.generate([1], Sampling(temperature=0), max_tokens=4).tokens}\n", errors
    assert [process.returncode for process in processes] == [0, 0]


@pytest.mark.exhaustive
def test_two_hosts_generate_and_serve(hosts, smol):
    expected = smol.generate("A loom is", Sampling(temperature=0), max_tokens=8).text

    def start(stack, *command):
        flags = ["-m", locate(tiny.SMOL), "--device", "cpu", "-tp", "--threads", "1"]
        return torchrun_on(hosts, stack, "-m", "--", "treadle", *command, *flags)

    with ExitStack() as stack:
        processes = start(stack, "generate", "A loom is", "--temperature=0", "--max-tokens=8")
        outputs = [process.communicate() for process in processes]
        assert [process.returncode for process in processes] == [0, 0], outputs
        assert [out for out, _ in outputs] == [expected + "\n", ""]

        leader, _ = start(stack, "serve", "--port=8000")
        assert any("http://127.0.0.1:8000" in line for line in leader.stderr)
        body = json.dumps({"prompt": "A loom is", "temperature": 0, "max_tokens": 8})
        client = (
            "import sys, urllib.request as r; "
            "print(r.build_opener(r.ProxyHandler({})).open(r.Request("
            "'http://127.0.0.1:8000/v1/completions', sys.argv[1].encode(), "
            "{'Content-Type': 'application/json'})).read().decode())"
        )
        answer = subprocess.check_output([*hosts[0], sys.executable, "-c", client, body])
        assert json.loads(answer)["choices"][0]["text"] == expected


def test_a_worker_lost_while_idle_shows_in_the_status(tiny_folder):
    with LLM(tiny_folder, tensor_parallel=2, **SMALL) as llm:
        assert llm.status().is_healthy
        workers()[0].kill()
        assert any(time.sleep(0.05) or not llm.status().is_healthy for _ in range(600))
