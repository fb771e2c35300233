"""Small seeded models, made by the libraries that own their formats."""

import json
from itertools import chain, cycle, pairwise

import gguf
import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.backends.kv_cache import BLANK_STATE, pages_for
from treadle.formats.quant.gguf_types import TYPES, recoded_type
from treadle.weights import Dense, StoredMatrix
from treadle.weights.stored import in_memory

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GGML_TYPES = [gguf.GGMLQuantizationType(type_id) for type_id in TYPES]
SETTINGS = {
    "vocab_size": 203,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "eos_token_id": None,
}


def llama(**settings):
    torch.manual_seed(0)
    return randomized(LlamaForCausalLM(LlamaConfig(**SETTINGS | settings)))


def randomized(model):
    """Every tensor matters: none keeps its initial zeros or ones."""
    model = model.eval().requires_grad_(False)
    scalars = [
        (name, each)
        for name, each in model.named_buffers()
        if name.endswith(("scalar", "correction_bias"))
    ]
    for name, tensor in (*model.named_parameters(), *scalars):
        if tensor.ndim > 1:
            tensor.normal_(0, 1 / tensor.shape[-1] ** 0.5)
        else:
            tensor.normal_(-2.0 if "A_log" in name else tensor.mean().item(), 0.3)
    return model


def judged(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def some_tokens(count, vocabulary=SETTINGS["vocab_size"], seed=0):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def errors(actual, expected):
    """Each row's distance from what is expected, relative to its size."""
    return np.linalg.norm(actual - expected, axis=-1) / (np.linalg.norm(expected, axis=-1) + 1e-30)


def error(actual, expected):
    return errors(actual, expected).max()


def run_graph(graph, tokens, device="cpu", cuts=(), threads=2, **switches):
    """Every token's result, from steps that end at the cuts, over pages that are out of order."""
    pages = list(range(pages_for(len(tokens))))[::-1]
    edges = list(pairwise([0, *cuts, len(tokens)]))
    rows = max(stop - start for start, stop in edges)
    backend = backend_for(device)(
        graph, Resources([len(pages)] * 2, len(tokens), rows, rows, threads, 3, **switches)
    )
    slots = pairwise(chain([BLANK_STATE], cycle([2, 1])))
    results = [
        backend.step([ScheduledChunk(tokens[a:b], a, [pages, pages], b - a, *next(slots))]).copy()
        for a, b in edges
    ]
    backend.close()
    return np.concatenate(results)


def backend_of(llm):
    return llm._engine.call(lambda core: core.backend)


def memory_in_use(llm):
    """How many pages of each kind, and then states, once all that was asked has been done."""

    def count(core):
        cache = core.scheduler.cache
        return [*(len(pool.users) for pool in cache.pools.values()), len(cache.states.users) - 1]

    return llm._engine.call(count)


def random_blocks(kind, rows, columns, seed=0):
    """A tensor's bytes: any pattern of bits whose weights are of a moderate size."""
    rng = np.random.default_rng(seed)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    if block == 1:
        values = rng.standard_normal((rows, columns), np.float32) / 8
        return gguf.quantize(values, kind).view(np.uint8)
    blocks = rng.integers(0, 256, (rows * columns // block, size), np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = blocks[:, 0] % 4 + 118
    elif kind.name == "IQ1_M":
        blocks[:, -1] = blocks[:, -1] % 16 + 16
    elif kind.name != "NVFP4":
        count = 2 if kind.name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
        is_last = kind.name in ("Q2_K", "Q3_K", "Q6_K", "TQ1_0", "TQ2_0")
        scales = blocks[:, -2 * count :] if is_last else blocks[:, : 2 * count]
        bound = 2e-4 if block == 256 else 1e-2
        scales.view(np.float16)[:] = rng.uniform(-bound, bound, (len(blocks), count))
    return blocks.reshape(rows, -1)


def stored(matrix):
    return in_memory(Dense(matrix) if isinstance(matrix, np.ndarray) else matrix)


def random_matrix(kind, rows, columns, seed=0):
    tensor_type = TYPES.get(kind.value) or recoded_type(kind.value)
    data = random_blocks(kind, rows, columns, seed)
    blocks = data.reshape(rows, -1, tensor_type.block_bytes)
    return StoredMatrix(
        (rows, columns),
        tensor_type.coding,
        lambda *range: tensor_type.decode(blocks[slice(*range)]),
    )


def write_gguf(path, model, kind_of=lambda name: None, extra=lambda writer: None, **splitting):
    """Write the model as llama.cpp lays it out. A tensor given a kind gets random blocks of it,
    in the model too."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama", **splitting)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    extra(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        order = np.arange(len(tensor))
        if "q_proj" in name or "k_proj" in name:  # the two halves of a head are interleaved
            order = order.reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
        theirs = names.get_name(name, (".weight", ".bias"))
        if tensor.ndim == 2 and (kind := kind_of(theirs)) is not None:
            data = random_blocks(kind, *tensor.shape, seed=list(name.encode()))
            tensor.copy_(torch.tensor(gguf.dequantize(data, kind)))
            writer.add_tensor(theirs, data[order], raw_dtype=kind)
        else:
            writer.add_tensor(theirs, tensor.numpy()[order])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
