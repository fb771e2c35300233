"""The pass that divides a graph, and the planning of what goes where."""

import json
import sys
from functools import partial
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest
from support import families, ranks, rwkvs, tiny

from treadle import TreadleError
from treadle.backends.cpu import backend, memory, program
from treadle.cli.main import main
from treadle.formats import Checkpoint
from treadle.graph import ops
from treadle.load.description import ModelDescription
from treadle.load.devices import devices_for
from treadle.load.plan import LoadPlan
from treadle.measure.facts import placement_facts
from treadle.measure.synthetic import SHAPES, random_matrix, synthetic_checkpoint
from treadle.options import LoadOptions
from treadle.runtime import load_backend
from treadle.weights.rounding import behind_rotation, rotated_coding, signs

TOKENS, CUTS = tiny.some_tokens(80), [70, 71]
GIB = 2**30


@pytest.mark.parametrize(
    "family",
    families.breadth(
        ["qwen3_next"], [*families.FAMILIES, "ministral3", "rwkv 4", "rwkv 5.2", "rwkv 6", "rwkv 7"]
    ),
)
def test_every_architecture_keeps_its_bits(family, tmp_path):
    if family.startswith("rwkv"):
        source = rwkvs.write_pth(tmp_path / "m.pth", rwkvs.checkpoint(family.split()[1]))
    else:
        families.model_of(family).save_pretrained(source := tmp_path / "model")
    model = ModelDescription(source, LoadOptions()).model
    expected = tiny.run_graph(model.logits, TOKENS, cuts=CUTS)
    for place in ranks.tensor_parallel_shares(3, 2, 1), ranks.layer_split:
        np.testing.assert_array_equal(
            ranks.run_divided(model, place, TOKENS, CUTS, tmp_path)[0], expected
        )


def test_rows_that_fill_several_slots_arrive(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.backends.cpu.shared_memory._LEAST_SLOT_WORDS", 500)
    model = ModelDescription(tiny_folder, LoadOptions()).model
    actual, _ = ranks.run_divided(model, ranks.tensor_parallel_shares(1, 1), TOKENS, CUTS, tmp_path)
    np.testing.assert_array_equal(actual, tiny.run_graph(model.logits, TOKENS))


def test_a_rank_with_no_experts_keeps_in_step_with_their_all_gathers(tmp_path, monkeypatch):
    """As the CPU under `-tp --offload`. Each token has several rows there, and so more rounds."""
    monkeypatch.setattr("treadle.backends.cpu.shared_memory._LEAST_SLOT_WORDS", 500)
    families.model_of("mixtral").save_pretrained(tmp_path)
    model = ModelDescription(tmp_path, LoadOptions()).model

    def place(parts):
        return [(0, 0, 1) if part.role == "embedding" else (1, 1, 0) for part in parts]

    actual, _ = ranks.run_divided(model, place, TOKENS, CUTS, tmp_path)
    np.testing.assert_array_equal(actual, tiny.run_graph(model.logits, TOKENS))


@pytest.mark.parametrize("place", [ranks.tensor_parallel_shares(3, 2, 1), ranks.layer_split])
def test_the_reference_runs_a_ranks_graph(place, tmp_path):
    families.model_of("qwen3_next").save_pretrained(tmp_path)
    model = ModelDescription(tmp_path, LoadOptions()).model
    actual, _ = ranks.run_divided(model, place, TOKENS, CUTS, tmp_path, "reference")
    assert tiny.error(actual, tiny.run_graph(model.logits, TOKENS, "reference")) < 1e-4


@pytest.mark.parametrize(
    ("shape", "all_gathers"),
    families.breadth(
        [("smollm2-135m", 4 * 30 + 2)], [("smollm2-1.7b", 4 * 24 + 2), ("rwkv7-1.5b", 4 * 24 + 2)]
    ),
)
def test_each_rank_holds_its_share_of_weights_and_cache(shape, all_gathers):
    one, two = (
        LoadPlan(synthetic_checkpoint(shape), LoadOptions(device="cpu", tensor_parallel=count))
        for count in (None, 2)
    )
    for share in two.device_map.shares:
        assert 0.45 < share.footprint.weights / one.footprint.weights < 0.56
        assert 2 * share.footprint.pages[0] == one.footprint.pages[0]
        assert share.footprint.state <= 0.53 * one.footprint.state
        assert len(ops.all_gathers(share.graph)) == all_gathers


def test_a_load_on_one_device_does_no_parallel_planning(tiny_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "treadle.load.multi_device", None)
    assert LoadPlan(tiny_folder, LoadOptions(device="cpu")).fits
    with pytest.raises(ImportError):
        LoadPlan(tiny_folder, LoadOptions(device="cpu", tensor_parallel=2))


def test_a_layer_split_passes_on_only_the_residual_stream():
    model = ModelDescription(synthetic_checkpoint("llama-3.1-8b"), LoadOptions()).model
    graph = ranks.graphs_of(model, ranks.layer_split, gpus=range(3))[0]
    assert [op.edges[-1] for op in ops.all_gathers(graph)] == [4096, 4096, 128256]


def six_bits(shape):
    """In treadle's own format."""
    checkpoint = synthetic_checkpoint(shape)
    plain = checkpoint.weights.matrix

    def matrix(name, rows, columns):
        if rows == 1:
            return plain(name, rows, columns)
        return behind_rotation(random_matrix(rotated_coding(6, 128), rows, columns), signs(columns))

    checkpoint.weights.matrix = matrix
    return Checkpoint(SHAPES[shape], checkpoint.weights)


@pytest.fixture
def no_gpus(monkeypatch):
    monkeypatch.setattr("treadle.backends.cuda.backend.CudaBackend.gpu_count", lambda: 0)
    monkeypatch.setattr("treadle.util.machine.free_memory", lambda: 32 * GIB)


@pytest.mark.parametrize("tensor_parallel", families.breadth([None], [True]))
def test_llama_70b_fits_three_gpus_and_two_only_by_offloading(tensor_parallel, no_gpus):
    def plan(split, **more):
        options = {"cache_size": 16384, "cache_bits": 6, "tensor_parallel": tensor_parallel}
        return LoadPlan(six_bits("llama-3.1-70b"), LoadOptions(gpu_split=split, **options, **more))

    three = plan("24,24,16")
    assert three.fits and three.resources.pages[0] == 16384 // 64
    facts, hidden, vocabulary = placement_facts(three), 8192, 128256
    assert facts["exchanges_per_token"] == (2 * 80 + 2 if tensor_parallel else 3)
    # Around a ring of three, each of a sum's float16 passes four links.
    sent = 2 * 80 * 4 * 2 * hidden if tensor_parallel else 4 * (2 * hidden + vocabulary)
    assert facts["exchanged_bytes_per_token"] == pytest.approx(sent, rel=0.06)
    assert 54e9 < three.footprint.weights < 55e9
    assert all(
        s.needed_bytes <= n * GIB
        for s, n in zip(three.device_map.shares, (24, 24, 16), strict=True)
    )
    with pytest.raises(
        TreadleError, match=r"needs \d+\.\d \+ \d+\.\d GB.*25.8 \+ 25.8 GB.*--offload"
    ):
        load_backend(plan("24,24"))
    offloaded = plan("24,24", offload=True)
    *gpus, cpu = offloaded.device_map.shares
    assert offloaded.fits and cpu.device.name == "cpu" and cpu.footprint.weights < 10e9
    assert all(share.needed_bytes > 22.5 * GIB for share in gpus)


def test_gpus_are_filled_in_order_and_only_if_needed(no_gpus):
    def held(split):
        options = LoadOptions(gpu_split=split, cache_size=2048)
        shares = LoadPlan(six_bits("llama-3.1-8b"), options).device_map.shares
        return {share.device.name: share.needed_bytes / GIB for share in shares}

    assert list(held("20,24")) == ["cuda:0"] and list(held([0, 24])) == ["cuda:1"]
    both = held("6,24,24")
    assert list(both) == ["cuda:0", "cuda:1"] and 5.7 < both["cuda:0"] <= 6


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"gpu_split": "9,9", "tensor_parallel": True, "offload": True}, ["cuda:0", "cuda:1"]),
        ({"gpu_split": "0,9,9", "tensor_parallel": True}, ["cuda:1", "cuda:2"]),
        ({"gpu_split": "0.1,0", "tensor_parallel": True, "offload": True}, ["cpu"]),
        ({"gpu_split": "0.1,0.1", "offload": True}, ["cpu"]),
    ],
)
def test_a_device_that_gets_nothing_has_no_rank(tiny_folder, no_gpus, options, names):
    plan = LoadPlan(tiny_folder, LoadOptions(**options))
    assert plan.fits and [share.device.name for share in plan.device_map.shares] == names
    assert plan.backend.is_gpu == (names != ["cpu"])


def test_ranks_that_share_a_memory_divide_it_by_their_sizes(monkeypatch):
    cuda = "treadle.backends.cuda.backend.CudaBackend"
    monkeypatch.setattr(f"{cuda}.gpu_count", lambda: 1)
    for function in f"{cuda}.free_memory", "treadle.util.machine.free_memory":
        monkeypatch.setattr(function, lambda *_: 40 * GIB)
    monkeypatch.setenv("TREADLE_LINK", "gloo")
    for device, name in ("cpu", "cpu"), ("cuda", "cuda:0"):
        devices = devices_for(LoadOptions(device, tensor_parallel=True, gpu_split="60,20"))
        assert [(d.name, round(d.free_bytes / GIB)) for d in devices] == [(name, 30), (name, 10)]


def test_experts_are_offloaded_first(tmp_path, no_gpus):
    source = ranks.write_model(tmp_path, "experts")
    options = {"cache_size": 64, "chunk_size": 64}
    whole = LoadPlan(source, LoadOptions(gpu_split="9", **options)).needed_bytes
    plan = LoadPlan(source, LoadOptions(gpu_split=[(whole - 1e6) / GIB], offload=True, **options))
    holdings = [device["holds"] for device in placement_facts(plan)["devices"]]
    assert holdings == ["4 of 4 blocks, the head", "the embedding, the experts of 1 of 1 layers"]


@pytest.mark.exhaustive
def test_predicted_bytes_are_those_allocated_on_the_cpu(monkeypatch, tmp_path):
    sizes = []

    def allocate(*arguments, **keywords):
        sizes.append((array := memory.allocate(*arguments, **keywords)).nbytes)
        return array

    for module in backend, program:
        monkeypatch.setattr(module, "allocate", allocate)
    monkeypatch.setattr(backend.packing, "load", lambda *_: None)
    options = LoadOptions(device="cpu", tensor_parallel=True, gpu_split="3,2", cache_size=4096)
    plan = LoadPlan(synthetic_checkpoint("smollm2-1.7b"), options)
    for share in plan.device_map.shares:
        sizes.clear()
        share.device.backend(share.graph, plan.resources).close()
        predicted = share.footprint.weights + share.footprint.working
        predicted += plan.device_map.sizing.cache_bytes(share.footprint)
        assert predicted == pytest.approx(sum(sizes), rel=0.05)


@pytest.mark.parametrize(
    "options", [{}, {"tensor_parallel": True, "gpu_split": "3,2"}, {"gpu_split": "1.5,9"}], ids=str
)
def test_predicted_bytes_are_those_allocated_on_a_gpu(monkeypatch, no_gpus, options):
    """The tensors are only shapes. What is reserved for CUDA's libraries is none of them."""
    import torch

    from treadle.backends.cuda import backend, device, packing

    gpu = device.CudaDevice("H100", device.HOPPER, 132, 227 << 10, torch.device("meta"))
    monkeypatch.setattr(backend, "current_device", lambda *_: gpu)
    monkeypatch.setattr(packing, "load", lambda *_: None)
    sizes = []

    def noted(make, *arguments, **keywords):
        sizes.append((tensor := make(*arguments, **keywords)).nbytes)
        return tensor

    gpu.zeros, gpu.upload = partial(noted, gpu.zeros), partial(noted, gpu.upload)
    options = LoadOptions("cuda", cache_size=4096, cache_bits=6, **options)
    plan = LoadPlan(synthetic_checkpoint("smollm2-1.7b"), options)
    assert len(plan.device_map.shares) == 1 + bool(options.gpu_split)
    for share in plan.device_map.shares:
        sizes.clear()
        loaded = backend.CudaBackend(share.graph, plan.resources, communicator=Mock())
        sizes += [cache.nbytes for cache in loaded._runner.caches]
        predicted = share.footprint.weights + share.footprint.working - backend._RESERVE
        predicted += plan.device_map.sizing.cache_bytes(share.footprint)
        assert predicted == pytest.approx(sum(sizes), rel=0.05)


def test_a_gpu_keeps_room_for_the_cos_sin_cache_of_a_long_sequence(no_gpus):
    def working(tokens):
        options = LoadOptions("cuda", cache_size=tokens)
        return LoadPlan(synthetic_checkpoint("llama-3.2-1b"), options).footprint.working

    head_size, length = 64, 131072
    assert working(length) - working(4096) == (length - 4096) * head_size * 4
    assert working(2 * length) == working(length)


def test_info_prints_the_placement(tiny_folder, capsys):
    flags = ["info", "-m", str(tiny_folder), "--device", "cpu", "-tp", "-gs", "3,1"]
    assert main([*flags, "--json"]) == main(flags) == 0
    facts, *lines = capsys.readouterr().out.splitlines()
    weights = [device["weight_bytes"] for device in json.loads(facts)["devices"]]
    assert all(first > second for first, second in pairwise(weights))
    assert sum("% of the embedding, 4 of 4 blocks, the head" in line for line in lines) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-gs 20,x", "GiB for each GPU"),
        ("-gs 0,0", "GiB for each GPU"),
        ("-gs nan", "GiB for each GPU"),
        ("-tp 0", "from 1 to 64"),
        ("-tp 3 -gs 1,1", "one for each rank"),
        ("-tp 64 --device cuda", "lower -tp"),
        ("-tp --device reference", "does not go with"),
        ("--offload --device cpu", "does not go with --offload"),
    ],
)
def test_flags_that_cannot_work_are_refused(tiny_folder, capsys, flags, message):
    assert main(["info", "-m", str(tiny_folder), *flags.split()]) == 1
    assert message in capsys.readouterr().err
