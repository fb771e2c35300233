"""Cutting matmuls by their inputs. The reference runs the GPUs' graphs, and adds in float32."""

from functools import partial
from itertools import product

import gguf
import packed
import pytest
from peft import LoraConfig, get_peft_model
from support import families, ranks, rwkvs, tiny
from support.breadth import by_default
from support.ranks import collectives

from treadle.graph import ops
from treadle.load.description import ModelDescription
from treadle.options import LoadOptions

TOKENS = tiny.some_tokens(9)
SPECIMENS = sorted(folder.name for folder in families.GGUF_SPECIMENS.iterdir())
FORMATS = {
    "grouped": None,
    "exl3": packed.exl3,
    "exl2": partial(
        packed.exl2, mix=[(0.05, 8, 32), (0.4, 5, 32), (1, 4, 64)]
    ),  # a run of one group
    "act-order": packed.gptq,
    "gptq": partial(packed.gptq, is_ordered=False),
    "awq": packed.awq,
    "fp8": packed.fp8,
    "mxfp4": packed.mxfp4,
}


def model_of(source, **options):
    return ModelDescription(source, LoadOptions(**options)).model


def checked(model, shares, folder, gpus=None, adapter=0):
    """Rank 0's collectives, once the ranks have given the logits of one device."""

    def run(shares, gpus):
        place = ranks.tensor_parallel_shares(*shares)
        return ranks.run_divided(model, place, TOKENS, [7, 8], folder, "reference", gpus, adapter)

    expected = run([1], [])[0] if adapter else tiny.run_graph(model.logits, TOKENS, "reference")
    actual, graphs = run(shares, gpus or range(len(shares)))
    assert tiny.error(actual, expected) < 2e-5
    assert len(set(map(collectives, graphs))) == 1
    return collectives(graphs[0])


@pytest.mark.parametrize(
    "name",
    by_default(SPECIMENS, "deepseek_v3", "gemma4_text-experts", "gpt_oss", "qwen3_5_moe_text"),
)
def test_every_family_adds_up_to_its_logits(name, tmp_path):
    assert "R" in checked(model_of(families.GGUF_SPECIMENS / name / "m.gguf"), (3, 2, 1), tmp_path)


@pytest.mark.parametrize(("version", "layer"), [("4", "RgR"), ("6", "RgR"), ("7", "RR")])
def test_rwkv_adds_up_to_its_logits(version, layer, tmp_path):
    """Before version 7, a gate of its own is gathered for the channel mix's result."""
    model = model_of(rwkvs.write_pth(tmp_path / "m.pth", rwkvs.checkpoint(version)))
    assert checked(model, (3, 2), tmp_path) == f"g{layer * (len(model.blocks) // 2)}g"


@pytest.mark.parametrize(
    "name",
    ["llama", "llama-fused", "gpt2", "gemma3_text", "glm4_moe", "gpt_oss", "qwen3_5_moe_text"],
)
def test_a_block_has_one_all_reduce_and_no_all_gather(name):
    """Whatever its biases, norms, routers, shared experts and shared key heads."""
    model = model_of(families.GGUF_SPECIMENS / name / "m.gguf")
    graph = ranks.graphs_of(model, ranks.tensor_parallel_shares(1, 1), gpus=range(2))[0]
    assert collectives(graph) == f"g{'R' * len(model.blocks)}g"


def write_model(folder, kind, layers):
    """One layer, whose heads are as wide as a rotation."""
    sizes = {"head_dim": 128, "num_attention_heads": 3, "num_key_value_heads": 3}
    return ranks.write_model(folder, kind, layers, num_hidden_layers=1, mlp_only_layers=[], **sizes)


@pytest.mark.parametrize(
    ("format", "kind"),
    by_default(
        list(product(FORMATS, ["dense", "experts"])),
        *[("exl2", "dense"), ("exl3", "experts"), ("awq", "experts")],
    ),
)
def test_every_format_is_cut_by_its_inputs(format, kind, tmp_path):
    """But for act-order after attention, whose groups have inputs from all heads."""
    quant = "q4" if format == "grouped" else None
    model = model_of(write_model(tmp_path, kind, FORMATS[format]), quant=quant)
    expected = "gggRg" if format in ("exl2", "act-order") else "gRRg"
    for shares in (1, 1), (4, 2, 3):
        assert checked(model, shares, tmp_path) == expected


def test_heads_that_share_a_rotation_are_not_gathered(tmp_path):
    """Five KV heads of 64 features, so the ranks' edge lies within a rotation of 128."""
    model = model_of(ranks.write_model(tmp_path, "dense", packed.exl3))
    assert checked(model, (1, 1), tmp_path) == "gRRRRg"


def test_experts_with_orders_of_their_own_are_all_gathered(tmp_path):
    def shuffled(rng, outputs, inputs):
        layer = packed.gptq(rng, outputs, inputs)
        return layer | {".g_idx": rng.permutation(layer[".g_idx"])}

    model = model_of(write_model(tmp_path, "experts", shuffled))
    assert "R" not in checked(model, (1, 1), tmp_path)


@pytest.mark.parametrize(("head_size", "layer"), [(256, "RR"), (128, "ggR")])
def test_blocks_of_k_types_stay_whole_and_are_dealt_out_evenly(head_size, layer, tmp_path):
    """Three blocks for two ranks. Where a head ends within a block, attention is all-gathered."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "head_dim": head_size}
    llama = families.model_of("llama", **sizes, num_attention_heads=2, num_key_value_heads=2)

    def describe_heads(writer):
        writer.add_key_length(head_size)

    q4_k = gguf.GGMLQuantizationType.Q4_K
    model = model_of(tiny.write_gguf(tmp_path / "m.gguf", llama, lambda _: q4_k, describe_heads))
    assert checked(model, (1, 1), tmp_path) == f"g{layer * 2}g"
    graphs = ranks.graphs_of(model, ranks.tensor_parallel_shares(1, 1), gpus=range(2))
    first, second = (sum(matrix.size for matrix in ops.matrices(graph)) for graph in graphs)
    assert first == pytest.approx(second, rel=0.02)


@pytest.mark.parametrize("quant", by_default([None, "q4"], "q4"))
def test_an_adapter_needs_no_collective_of_its_own(quant, tmp_path):
    base = families.model_of("qwen2", hidden_size=256, intermediate_size=384)
    base.save_pretrained(tmp_path / "model")
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    model = model_of(tmp_path / "model", lora=tmp_path / "adapter", quant=quant)
    assert checked(model, (3, 2), tmp_path, adapter=1) == "gRRRRg"


def test_gpus_beside_a_cpu_gather_their_partial_sums(tiny_folder, tmp_path):
    """As under `-tp --offload`, since the CPU has no all-reduce."""
    assert checked(model_of(tiny_folder), (1, 1, 0), tmp_path, gpus=range(2)) == "g" * 6


def test_no_sum_is_split_that_a_cpu_has_a_share_of(tiny_folder):
    model = model_of(tiny_folder)
    inputs = {op.x.width for op in model.linears}
    for graph in ranks.graphs_of(model, ranks.tensor_parallel_shares(1, 1), gpus=[0]):
        assert {matrix.shape[1] for matrix in ops.matrices(graph)} == inputs
