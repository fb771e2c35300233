"""Small models of each kind in each format, and ranks to run them on."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from tempfile import TemporaryDirectory

import numpy as np
import packed

from support import families, rwkvs
from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.backends.kv_cache import pages_for
from treadle.formats.quant.treadle_format import member_names
from treadle.graph import ops
from treadle.load.description import ModelDescription
from treadle.load.devices import Device
from treadle.load.multi_device import Parts
from treadle.options import LoadOptions
from treadle.parallel.communicators import CommunicatorSpec, connect
from treadle.quantize.blocks import names_of

# Wide enough for several rotations, with heads that no count of ranks divides.
_WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "vocab_size": 296}
_WIDE |= {"num_attention_heads": 10, "num_key_value_heads": 5}
KINDS = {
    "dense": ("qwen3", _WIDE),
    "experts": ("qwen3_moe", _WIDE | {"moe_intermediate_size": 256, "num_hidden_layers": 2}),
    "hybrid": ("qwen3_5_text", _WIDE | {"linear_value_head_dim": 64}),
    "rwkv": None,
}


def write_model(folder, kind, layers=None, **changes):
    """With `layers`, its matrices are random ones from that function of `packed`."""
    if kind == "rwkv":
        source = rwkvs.write_pth(folder / "m.pth", rwkvs.checkpoint("7", 256, 2, 32, 296))
    else:
        family, sizes = KINDS[kind]
        families.model_of(family, **sizes | changes).save_pretrained(source := folder / "floats")
    if not layers:
        return source
    model, rng = ModelDescription(source, LoadOptions()), np.random.default_rng(0)
    weights, table = model.checkpoint.weights, model.model.embedding.table
    tensors = {name: matrix.dequantize() for name, matrix in weights.taken.items()}
    for op in model.model.linears:
        if not op.keeps_floats and op.matrix is not table:
            names = names_of(op.matrix, weights)
            for name in names:
                del tensors[name]
            for name in member_names(*names, op.experts) if op.experts > len(names) else names:
                layer = layers(rng, op.width, op.x.width)
                tensors |= packed.named(name.removesuffix(".weight"), layer)
    config = model.checkpoint.config | {"quantization_config": {"treadle_format": 1}}
    return packed.write_checkpoint(folder / "packed", config, tensors)


def tensor_parallel_shares(*shares):
    return lambda parts: [shares] * len(parts)


def layer_split(parts):
    """A layer split over three ranks, the last of which has all experts."""
    return [
        np.eye(3)[2 if p.role == "experts" else n * 3 // len(parts)] for n, p in enumerate(parts)
    ]


def graphs_of(model, place, gpus=()):
    """Each rank's graph, if the ranks in `gpus` are GPUs."""
    placement = place((parts := Parts(model)).all)
    numbers = range(len(placement[0]))
    return list(map(parts.sharding(placement, [n in gpus for n in numbers]).graph, numbers))


def collectives(graph):
    """A letter for each of a rank's collectives: g for an all-gather, and R for an all-reduce."""
    return "".join("R" if isinstance(op, ops.AllReduce) else "g" for op in ops.all_gathers(graph))


def run_divided(
    model, place, tokens, cuts, folder, device="cpu", gpus=(), adapter=0, link="memory"
):
    """As `tiny.run_graph`, with a thread for each rank. Also gives the ranks' graphs."""
    edges, pages = list(pairwise([0, *cuts, len(tokens)])), list(range(pages_for(len(tokens))))
    graphs = graphs_of(model, place, gpus)
    resources = Resources([len(pages)] * 2, *[len(tokens)] * 3, 1, len(edges) + 1)
    with TemporaryDirectory(dir=folder) as private, ThreadPoolExecutor(len(graphs)) as pool:
        spec, own_device = CommunicatorSpec(link, len(graphs), private), Device(device, 0, 0, 1)
        # gloo's ends wait for each other, and each end of shared memory starts by clearing it.
        each = pool.map if link == "gloo" else map
        ends = list(each(lambda n: connect(spec, n, own_device, graphs[n]), range(len(graphs))))

        def run(own, communicator):
            try:
                backend = backend_for(device)(own, resources, communicator)
                steps = (
                    ScheduledChunk(tokens[a:b], a, [pages] * 2, b - a, n, n + 1, adapter)
                    for n, (a, b) in enumerate(edges)
                )
                return np.concatenate([backend.step([chunk]).copy() for chunk in steps])
            except BaseException:
                communicator.abort()
                raise

        logits, *_ = pool.map(run, graphs, ends)
    return logits, graphs
