"""Whole models against transformers."""

from itertools import product

import gguf
import numpy as np
import pytest
import torch
from support import tiny
from support.families import breadth
from transformers import AutoModelForCausalLM

from treadle.formats.hub import locate
from treadle.graph import ops
from treadle.graph.passes import optimize
from treadle.load.plan import LoadPlan
from treadle.measure import quality
from treadle.options import LoadOptions

Kind = gguf.GGMLQuantizationType
TOLERANCES = {"reference": 2e-4, "cpu": 1e-3}
ORIGINAL = {"original_max_position_embeddings": 512}
YARN = {"rope_type": "yarn", "factor": 8.0, **ORIGINAL}
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.5] * 8,
    "long_factor": [9.0] * 8,
    **ORIGINAL,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def graph_of(path, **options):
    return LoadPlan(path, LoadOptions(**options)).graph


def rope_of(path, **options):
    return ops.attention_layers(graph_of(path, **options))[0].rope


@pytest.mark.parametrize("device", breadth(["reference"], TOLERANCES))
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1},
        {"hidden_size": 72, "intermediate_size": 101, "head_dim": 100},
        {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128},
    ],
    ids=["plain", "tied", "biased", "odd sizes", "wide group"],
)
def test_llama(tmp_path, device, settings):
    model, tokens = tiny.llama(**settings), tiny.some_tokens(300)
    model.save_pretrained(tmp_path)
    ours = tiny.run_graph(graph_of(tmp_path), tokens, device, cuts=[1, 70, 73, 290, 291])
    assert tiny.error(ours, tiny.judged(model, tokens)) < TOLERANCES[device]


@pytest.mark.parametrize(
    ("device", "old_spelling"), breadth([("cpu", True)], product(TOLERANCES, [False, True]))
)
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        LLAMA3 | ORIGINAL,
        YARN,
        YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.3},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    ],
    ids=["linear", "llama3", "yarn", "yarn tuned", "yarn mscale"],
)
def test_scaled_rope_past_position_3000(tmp_path, device, old_spelling, rope):
    model = tiny.llama(rope_parameters=rope | {"rope_theta": 5e4}, num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    if old_spelling:
        old = {name.removeprefix("rope_"): value for name, value in rope.items()}
        settings = {"rope_parameters": None, "rope_scaling": old, "rope_theta": 5e4}
        tiny.edit_json(tmp_path / "config.json", **settings)
    tokens = tiny.some_tokens(3100)
    ours = tiny.run_graph(graph_of(tmp_path), tokens, device, cuts=[1500, 3099])
    assert tiny.error(ours, tiny.judged(model, tokens)) < TOLERANCES[device]


def test_dynamic_ntk_is_fixed_for_the_length(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny.llama(rope_parameters=rope, max_position_embeddings=64)
    model.save_pretrained(tmp_path)
    for length in (64, 200):
        tokens = tiny.some_tokens(length)
        ours = tiny.run_graph(graph_of(tmp_path, length=length), tokens, "reference")
        assert tiny.error(ours, tiny.judged(model, tokens)) < TOLERANCES["reference"]


def test_rope_flags_follow_their_formulas(folder):
    exponents = -2 * np.arange(8) / 16
    plain, stretched = 1e4**exponents, (1e4 * 2.5 ** (16 / 14)) ** exponents
    for options, expected in [
        ({"length": 100_000}, plain),
        ({"rope_scale": 3}, plain / 3),
        ({"rope_alpha": 2.5}, stretched),
        ({"rope_alpha": 2.5, "rope_scale": 3}, stretched / 3),
    ]:
        np.testing.assert_allclose(rope_of(folder, **options).frequencies, expected)

    tiny.edit_json(folder / "config.json", rope_parameters={"rope_type": "linear", "factor": 4})
    np.testing.assert_allclose(rope_of(folder, rope_scale=3).frequencies, plain / 3)


@pytest.mark.parametrize("rope", [YARN, LONG_ROPE, DYNAMIC], ids=lambda rope: rope["rope_type"])
def test_a_short_length_or_cache_changes_no_logit(tmp_path, rope):
    model, tokens = tiny.llama(rope_parameters=rope | {"rope_theta": 1e4}), tiny.some_tokens(90)
    model.save_pretrained(tmp_path)
    options = [{}, {"length": 100}, {"length": 512}, {"cache_size": 128}, {"cache_size": 8192}]
    graphs = [graph_of(tmp_path, **each) for each in options]
    graphs.append(quality.plan_for(tmp_path, LoadOptions()).graph)
    graphs.append(LoadPlan(tmp_path, LoadOptions(length=100, draft=tmp_path)).graph)
    for graph in graphs:
        ours = tiny.run_graph(graph, tokens, "reference")
        assert tiny.error(ours, tiny.judged(model, tokens)) < TOLERANCES["reference"]


@pytest.mark.parametrize("scaling", ["llama3", "yarn", "linear"])
def test_a_ggufs_rope_scaling(tmp_path, scaling):
    rope = {"llama3": LLAMA3 | ORIGINAL, "yarn": YARN}.get(scaling, {"factor": 8.0})
    model = tiny.llama(rope_parameters=rope | {"rope_type": scaling, "rope_theta": 1e4})
    expected = model.model.rotary_emb.inv_freq.numpy()

    def describe(writer):
        if scaling == "llama3":
            divisors = 1e4 ** (-np.arange(8) / 8) / expected
            return writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling))
        writer.add_rope_scaling_factor(8.0)
        writer.add_rope_scaling_orig_ctx_len(512)

    path = tiny.write_gguf(tmp_path / "m.gguf", model, extra=describe)
    for length in (None, 64, 512, 10_000):
        ours = rope_of(path, length=length)
        np.testing.assert_allclose(ours.frequencies, expected, rtol=1e-6)
        assert ours.magnitude == pytest.approx(model.model.rotary_emb.attention_scaling)


@pytest.mark.parametrize(("device", "tolerance"), breadth([("reference", 2e-4)], [("cpu", 0.1)]))
def test_a_gguf_of_mixed_types(tmp_path, device, tolerance):
    model = tiny.llama(hidden_size=256, intermediate_size=512, attention_bias=True)
    kinds = {"attn_v": Kind.Q6_K, "0.ffn_up": Kind.Q5_K, "token_embd": Kind.Q6_K}

    def kind_of(name):
        return next((kind for part, kind in kinds.items() if part in name), Kind.Q4_K)

    path, tokens = tiny.write_gguf(tmp_path / "m.gguf", model, kind_of), tiny.some_tokens(70)
    ours = tiny.run_graph(graph_of(path), tokens, device)
    assert tiny.error(ours, tiny.judged(model, tokens)) < tolerance


def test_passes_fuse_a_layer_and_keep_its_result(tmp_path):
    tiny.llama(attention_bias=True, mlp_bias=True).save_pretrained(tmp_path)
    graph, tokens = graph_of(tmp_path), tiny.some_tokens(20)
    fused = optimize(graph)
    kinds = [type(op) for op in ops.in_order(fused)]
    assert kinds.count(ops.Linear) == 2 * 4 + 1
    assert kinds.count(ops.Elementwise) == len(ops.matmul_inputs(fused)) == 2 * 2 + 1
    results = (tiny.run_graph(each, tokens, "reference") for each in (fused, graph))
    assert tiny.error(*results) < 1e-5


@pytest.mark.parametrize(("quant", "tolerance"), [(None, 2e-3), ("q8", 0.06)])
def test_a_residual_stream_near_1e5(tmp_path, quant, tolerance):
    model, tokens = tiny.llama(), tiny.some_tokens(40)
    model.model.layers[0].mlp.down_proj.weight[7] *= 2e5
    model.save_pretrained(tmp_path)
    ours = tiny.run_graph(graph_of(tmp_path, quant=quant), tokens)
    assert tiny.error(ours, tiny.judged(model, tokens)) < tolerance


@pytest.mark.parametrize(("quant", "limit"), breadth([(None, 1e-3)], [("q8", 0.01), ("q4", 0.3)]))
def test_smollm2_stays_close_to_transformers(smol, shared, quant, limit):
    text = (shared / "texts" / "evaluation.txt").read_text("utf-8")
    tokens = smol.tokenizer.encode(text[:5000])[:512]
    judge = AutoModelForCausalLM.from_pretrained(locate(tiny.SMOL), dtype=torch.float32)
    expected = torch.tensor(tiny.judged(judge, tokens)).log_softmax(-1)
    ours = torch.tensor(tiny.run_graph(graph_of(tiny.SMOL, quant=quant), tokens)).log_softmax(-1)
    assert (expected.exp() * (expected - ours)).sum(-1).mean() < limit
