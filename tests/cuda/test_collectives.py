"""All-reduces among ranks that are threads, on one GPU or in Triton's interpreter.

gloo takes the very call that NCCL would. Over shared memory, partial sums are gathered and added.
"""

import threading
import time
from contextlib import nullcontext
from unittest.mock import Mock

import packed
import pytest
from support import families, ranks, tiny
from support.breadth import by_default

from treadle.backends import Resources, ScheduledChunk
from treadle.graph import ops
from treadle.load.description import ModelDescription
from treadle.options import LoadOptions
from treadle.parallel.channel import StallDetector

pytest.importorskip("triton")
import torch

from treadle.backends.cuda.backend import CudaBackend
from treadle.backends.cuda.compilation import DryRun
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.torch_communicator import TorchCommunicator

TOKENS = tiny.some_tokens(4)
FLOAT16 = 3e-3


@pytest.fixture(autouse=True)
def one_launch_at_a_time(monkeypatch):
    """The interpreter keeps the running program's number in a global."""
    lock, launch = threading.RLock(), CudaDevice.launch

    def locked(*arguments, **constants):
        with lock:
            launch(*arguments, **constants)

    monkeypatch.setattr(CudaDevice, "launch", locked)


def error_of(source, shares, folder, link="gloo", **options):
    """Against the reference on one device."""
    model = ModelDescription(source, LoadOptions(**options)).model
    place, gpus = ranks.tensor_parallel_shares(*shares), range(len(shares))
    actual, graphs = ranks.run_divided(model, place, TOKENS, [3], folder, "cuda", gpus, link=link)
    assert "R" in ranks.collectives(graphs[0])
    return tiny.error(actual, tiny.run_graph(model.logits, TOKENS, "reference"))


@pytest.mark.parametrize("link", by_default(["gloo", "memory"], "gloo"))
def test_massive_activations_pass_an_all_reduce(link, tmp_path):
    """A feature far beyond float16 sets the final norm, and so the size of all logits.

    The third rank has no heads, and so nothing to add after attention.
    """
    llama = families.model_of("llama", num_hidden_layers=1, attention_bias=True, mlp_bias=True)
    layer = llama.model.layers[0]
    layer.self_attn.o_proj.bias[7], layer.mlp.down_proj.bias[7] = 9.1e5, 7.3e5
    llama.model.norm.weight[:] = 1e4 * (torch.arange(llama.config.hidden_size) != 7)
    llama.save_pretrained(tmp_path)
    assert error_of(tmp_path, (1, 1, 1), tmp_path, link) < FLOAT16


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "layers", "quant"),
    [
        ("dense", packed.exl2, None),
        ("dense", None, "q4"),
        ("experts", packed.exl3, None),
    ],
)
def test_quantized_ranks_agree_with_the_reference(kind, layers, quant, tmp_path):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "mlp_only_layers": []}
    source = ranks.write_model(tmp_path, kind, layers, num_hidden_layers=1, **sizes)
    assert error_of(source, (3, 2), tmp_path, quant=quant) < FLOAT16


def test_an_all_reduce_runs_in_place_on_what_a_matmul_wrote(tiny_folder):
    model = ModelDescription(tiny_folder, LoadOptions()).model
    graph = ranks.graphs_of(model, ranks.tensor_parallel_shares(1, 1), range(2))[1]
    communicator = Mock(TorchCommunicator, rounds=lambda *_: [])
    backend = CudaBackend(graph, Resources([1, 1], 8, 8, 8, 1, 2), communicator)
    backend.step([ScheduledChunk([1], 0, [[0], []], 1)])
    lowering = backend._runner._model.program._lowering
    written = [op for kernel in lowering.plan.kernels for op in kernel[0].members[1:]]
    reduces = [op for op in lowering.values if isinstance(op, ops.AllReduce)]
    assert len(reduces) == len(model.blocks)
    for op, call in zip(reduces, communicator.all_reduce.call_args_list, strict=True):
        assert op.piece in written  # by an epilogue
        [rows] = call.args
        assert (rows.dtype, rows.data_ptr()) == (torch.half, lowering.values[op.piece].data_ptr())


def test_a_rank_that_waits_for_a_slow_compiler_is_not_stalled():
    waiter, detector, stalls, finished = threading.get_ident(), StallDetector(), [], []

    def compile_slowly():
        for _ in range(3):
            time.sleep(0.4)
            stalls.append(detector.poll(waiter))

    DryRun({"kernel": compile_slowly}).compile(nullcontext, finished.append)
    assert len(stalls) == 3 and max(stalls) < 2 and sum(finished) == 1
