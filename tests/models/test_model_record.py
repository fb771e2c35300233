"""A model's named parts and outputs: nothing is found by its position in the graph."""

from collections import Counter

import numpy as np
import pytest
import torch
from support import families, ranks, tiny

from treadle import LLM, models
from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.graph import ops
from treadle.graph.model import ops_by_block
from treadle.graph.passes import optimize, simplify
from treadle.graph.spaces import spaces
from treadle.load.description import ModelDescription
from treadle.load.multi_device import Parts
from treadle.load.plan import LoadPlan
from treadle.measure.facts import model_facts
from treadle.models.attention import self_attention
from treadle.models.rope import rope_from
from treadle.options import LoadOptions
from treadle.quantize.blocks import blocks_of, linear_sets_of
from treadle.quantize.converting import Recipe, convert

TOKENS, CUTS = tiny.some_tokens(40), [37, 38]
VOCABULARY, WIDTH = tiny.SETTINGS["vocab_size"], tiny.SETTINGS["hidden_size"]


@pytest.fixture
def define(monkeypatch):
    """Replaces Llama's definition by one with its own sums, start or finish."""

    def define(add=lambda x, y: x + y, start=lambda x: x, finish=lambda net, model: model):
        def llama(net):
            x, rope = start(net.embedding()), rope_from(net.config, 16)
            for _, layer in net.layers():
                normed = net.rms_norm(f"{layer}.input_layernorm", x)
                x = net.block(add(x, self_attention(net, f"{layer}.self_attn", normed, rope)))
                normed = net.rms_norm(f"{layer}.post_attention_layernorm", x)
                x = net.block(add(x, net.gated_mlp(f"{layer}.mlp", normed)))
            return finish(net, net.with_head(net.rms_norm("model.norm", x)))

        monkeypatch.setitem(models.ARCHITECTURES, "llama", llama)

    return define


def model_of(path, **options):
    return ModelDescription(path, LoadOptions(**options)).model


def kinds(some_ops):
    return Counter(type(op).__name__ for op in some_ops)


@pytest.mark.parametrize(("device", "tolerance"), [("reference", 1e-4), ("cpu", 5e-3)])
@pytest.mark.parametrize("family", families.breadth(["llama"], ["gemma2", "qwen3_5_text"]))
def test_a_step_gives_named_outputs(tmp_path, family, device, tolerance):
    (judge := families.model_of(family)).save_pretrained(tmp_path)
    theirs = judge(torch.tensor([TOKENS]), output_hidden_states=True)
    expected = {"logits": theirs.logits[0].numpy(), "hidden": theirs.hidden_states[-1][0].numpy()}
    for names in ["hidden"], ["logits", "hidden"]:
        graph, columns = model_of(tmp_path).select(*names)
        rows = tiny.run_graph(graph, TOKENS, device, CUTS)
        for name in names:
            assert tiny.error(rows[:, columns[name]], expected[name]) < tolerance


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_the_blocks_are_the_residual_stream(tiny_folder, device):
    theirs = tiny.llama()(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    model = model_of(tiny_folder)
    graph, columns = model.with_outputs(first=model.blocks[1]).select("hidden", "first")
    ours = tiny.run_graph(graph, TOKENS, device, CUTS)[:, columns["first"]]
    assert tiny.error(ours, theirs[1][0].numpy()) < 5e-3


def test_the_order_of_a_sum_changes_no_block_and_no_fusion(tiny_folder, define):
    def facts():
        model = model_of(tiny_folder)
        fused = ops.in_order(optimize(model.logits))
        return {
            "blocks": [kinds(block) for block in ops_by_block(model.blocks, model.logits)],
            "parts": [(part.role, kinds(part.ops)) for part in Parts(model).all],
            "fused": kinds(fused),
            "residuals": sum(bool(getattr(op, "residual", None)) for op in fused),
            "logits": tiny.run_graph(model.logits, TOKENS, cuts=CUTS).tolist(),
        }

    usual = facts()
    assert len(usual["blocks"]) == 5 and usual["residuals"] == 3  # the last joins the final norm
    define(add=lambda x, y: y + x)
    assert facts() == usual


def after_the_head(net, model):
    """Logits that are wider than the vocabulary, from a matmul that follows the head."""
    matrix = np.random.default_rng(0).standard_normal((256, VOCABULARY), np.float32)
    return model.with_outputs(logits=ops.Linear(model.logits, tiny.stored(matrix)))


def second_output(net, model):
    matrix = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32)
    return model.with_outputs(score=ops.Linear(model.outputs["hidden"], tiny.stored(matrix)))


@pytest.mark.parametrize("finish", [after_the_head, second_output])
def test_the_head_is_known_when_it_is_not_the_last_linear(tiny_folder, define, finish):
    define(finish=finish)
    plan = LoadPlan(tiny_folder, LoadOptions("reference", quant="q4", cache_bits=8))
    model = plan.model
    assert model.vocabulary == model.head.width == VOCABULARY
    assert model.head.matrix.parts[0].coding.bits == 6 == model.embedding.table.parts[0].coding.bits
    assert model_facts(plan)["head_bits_per_weight"] == 6.25
    named = [model.embedding, *model.blocks, model.head, model.outputs["hidden"]]
    assert set(named) <= set(ops.in_order(plan.graph))
    assert [part.role for part in Parts(model).all] == ["embedding", *["block"] * 4, "head"]
    sets = linear_sets_of(model, blocks_of(model))
    assert [linears.head for linears in sets if linears.head] == [(model.head,)]
    with LLM(tiny_folder, device="reference") as llm:
        assert llm._runtime.vocabulary == VOCABULARY


def test_passes_reach_a_second_output(tiny_folder, define):
    define(finish=second_output)
    model = model_of(tiny_folder, quant="q4")
    assert model.outputs["score"].x is model.head.x
    assert model.outputs["score"].matrix.parts[0].coding.bits == 4


def test_a_model_with_a_linear_after_its_head_converts(tiny_folder, define, tmp_path):
    def finish(net, model):
        square = tiny.stored(np.eye(VOCABULARY, dtype=np.float32))
        return model.with_outputs(logits=ops.Linear(model.logits, square))

    define(finish=finish)
    recipe, options = Recipe(bits=8, head_bits=5, windows=1), LoadOptions("reference", length=32)
    convert(tiny_folder, tmp_path / "out", recipe, options)
    assert model_of(tmp_path / "out").head.matrix.parts[0].coding.bits == 5


@pytest.mark.parametrize("where", ["start", "finish"])
def test_input_rows_have_a_row_for_every_token_under_the_passes(tiny_folder, define, where):
    def finish(net, model):
        return model.with_outputs(logits=model.outputs["hidden"] + ops.InputRows(WIDTH))

    define(**{where: finish if where == "finish" else lambda x: x + ops.InputRows(WIDTH)})
    graph = model_of(tiny_folder).logits
    space = spaces(simplify(graph))
    assert [space[op].outputs_only for op in space if isinstance(op, ops.InputRows)] == [False]

    def last_rows(graph):
        backend = backend_for("reference")(graph, Resources([1, 1], 40, 40, 40, 1, 1))
        given = np.random.default_rng(0).standard_normal((40, WIDTH), np.float32)
        return backend.step([ScheduledChunk(TOKENS, 0, [[0], [0]], 2, input_rows=given)])

    assert tiny.error(last_rows(optimize(graph)), last_rows(graph)) < 1e-5


def layer_split(parts):
    return [(1, 0) if n < 3 else (0, 1) for n in range(len(parts))]


@pytest.mark.parametrize("place", [lambda parts: [(1, 1)] * len(parts), layer_split])
def test_each_rank_reads_whole_input_rows_itself(tiny_folder, define, place):
    define(add=lambda x, y: x + y + rows, start=lambda x: x + rows)
    rows = ops.InputRows(WIDTH)
    for graph in ranks.graphs_of(model_of(tiny_folder), place):
        assert [op.width for op in ops.in_order(graph) if isinstance(op, ops.InputRows)] == [WIDTH]
        assert not any(isinstance(op.piece, ops.InputRows) for op in ops.all_gathers(graph))
