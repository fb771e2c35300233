"""Adapters, judged by PEFT, and for RWKV by merged weights in the authors' package."""

import shutil
from functools import partial
from importlib.util import find_spec

import gguf
import numpy as np
import pytest
import torch
from formats.test_packed_models import write as write_packed
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import rwkvs, tiny
from support.families import breadth, model_of, specimen

from treadle import LLM, Sampling, TreadleError
from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.backends.kv_cache import BLANK_STATE
from treadle.formats.lora.files import open_adapter
from treadle.graph import ops
from treadle.graph.passes import optimize
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = tiny.some_tokens(34)  # enough for transformers to take Phi-3's long RoPE
ROUNDING = {"reference": 1e-4, "cpu": 5e-3} | ({"cuda": 0.02} if find_spec("triton") else {})
LAYERS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
WEIGHTS = "adapter_model.safetensors"
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


def train(model, folder, seed=0, safe=True, exact_in=torch.float32, **settings):
    """Saves a random adapter. Gives the logits with it, and leaves the model as it was."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = get_peft_model(model, config).eval()
    for name, tensor in adapted.named_parameters():
        if "lora_" in name:
            tensor.data.copy_(tensor.data.normal_(0, 0.1).to(exact_in))
    adapted.save_pretrained(folder, safe_serialization=safe)
    logits = tiny.judged(adapted, TOKENS)
    assert tiny.error(tiny.judged(adapted.unload(), TOKENS), logits) > 0.1
    return logits


def graph_of(model, *adapters, **options):
    named = {str(number): path for number, path in enumerate(adapters, 1)}
    return LoadPlan(model, LoadOptions(lora=named, **options)).graph


def logits_of(graph, numbers, device="reference"):
    """For each adapter's number, from a shared step of prompts and then one of single tokens."""
    count, length = len(numbers), len(TOKENS)
    rows = count * length
    backend = backend_for(device)(
        graph, Resources([count] * 2, length, rows, rows, 2, 1 + 2 * count)
    )
    steps = []
    for start, stop, before, after in ((0, length - 1, 0, 1), (length - 1, length, 1, 2)):
        batch = []
        for n, number in enumerate(numbers):
            slots = BLANK_STATE, 1 + 2 * n, 2 + 2 * n
            memory = [[n], [n]], stop - start, slots[before], slots[after]
            batch.append(ScheduledChunk(TOKENS[start:stop], start, *memory, adapter=number))
        steps.append(backend.step(batch).reshape(count, stop - start, -1).copy())
    backend.close()
    return np.concatenate(steps, 1)


def error_of(model, adapter, expected, device="reference"):
    return tiny.error(logits_of(graph_of(model, adapter), [1], device)[0], expected)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two unlike adapters for the tiny model: their folders, and the logits with each."""
    folder, model = tmp_path_factory.mktemp("adapters"), tiny.llama()
    expected = {
        None: tiny.judged(model, TOKENS),
        "a": train(model, folder / "a"),
        "b": train(
            model, folder / "b", 1, r=32, target_modules=["v_proj", "lm_head", "embed_tokens"]
        ),
    }
    return {name: folder / name for name in "ab"}, expected


@pytest.fixture
def adapter(trained, tmp_path):
    """A copy of the first to change."""
    return shutil.copytree(trained[0]["a"], tmp_path / "adapter")


@pytest.mark.parametrize("device", ROUNDING)
def test_each_request_follows_its_own_adapter(tiny_folder, trained, device):
    ours = logits_of(graph_of(tiny_folder, *trained[0].values()), [0, 1, 2], device)
    assert tiny.error(ours, np.stack([*trained[1].values()])) < ROUNDING[device]


def test_other_rows_adapters_change_no_bit_on_the_cpu(tiny_folder, trained):
    graph = graph_of(tiny_folder, *trained[0].values())
    alone = [logits_of(graph, [number], "cpu")[0] for number in (2, 0, 1)]
    assert np.array_equal(logits_of(graph, [2, 0, 1], "cpu"), alone)


def test_requests_name_their_adapters_and_reuse_no_other_ones_prefix(tiny_folder, trained):
    with LLM(tiny_folder, lora=trained[0], device="cpu") as llm:
        for name, expected in trained[1].items():
            reply = llm.generate(TOKENS, Sampling(temperature=0), max_tokens=1, lora=name)
            assert (reply.tokens, reply.cached_tokens) == ([expected[-1].argmax()], 0)
            assert tiny.error(llm.session(lora=name).feed(TOKENS).logits, expected[-1]) < 5e-3


def test_an_adapter_with_no_name_serves_every_request(tiny_folder, trained):
    with LLM(tiny_folder, lora=trained[0]["a"], device="reference") as llm:
        assert tiny.error(llm.session().feed(TOKENS).logits, trained[1]["a"][-1]) < 1e-4


def test_a_fingerprint_follows_the_maths_and_not_the_path(trained, adapter):
    seen = {open_adapter(path).fingerprint for path in (trained[0]["a"], adapter)}
    assert len(seen) == 1
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=7)
    seen.add(open_adapter(adapter).fingerprint)
    tensors = load_file(adapter / WEIGHTS)
    tensors[f"{QUERIES}.lora_B.weight"][-1, -1] += 1
    save_file(tensors, adapter / WEIGHTS)
    assert len(seen | {open_adapter(adapter).fingerprint}) == 3


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 7}, "alpha_pattern": {"^model.*up_proj": 11}},
        {"layers_to_transform": [1], "target_modules": ["k_proj", "down_proj"], "bias": "all"},
        {"safe": False},
    ],
    ids=lambda settings: min(settings),
)
def test_settings_mean_what_they_do_in_peft(tiny_folder, tmp_path, settings):
    assert error_of(tiny_folder, tmp_path, train(tiny.llama(), tmp_path, **settings)) < 1e-4


@pytest.mark.parametrize("device", breadth(["reference"], ["cpu"]))
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"fan_in_fan_out": True, "target_modules": ["c_attn", "c_proj", "c_fc", "wpe"]}),
        ("phi3", {}),
        ("qwen3", {"target_modules": ["lm_head"]}),
        ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3_text", {"target_modules": ["embed_tokens"]}),
        ("gemma4_text small", {}),
        ("qwen3_5_text", {}),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "shared_expert_gate"]}),
        ("lfm2", {}),
        ("deepseek_v3", {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
        ("nemotron_h", {"target_modules": ["in_proj", "q_proj", "up_proj", "down_proj"]}),
    ],
)
def test_a_family_matches_peft(tmp_path, family, settings, device):
    (model := model_of(family)).save_pretrained(tmp_path / "m")
    expected = train(model, tmp_path / "a", **settings)
    assert error_of(tmp_path / "m", tmp_path / "a", expected, device) < ROUNDING[device]


@pytest.mark.parametrize("method", breadth(["gguf"], ["gptq", "exl2", "exl3"]))
def test_a_quantized_model_matches_peft_on_its_twin_of_floats(tmp_path, method):
    if method == "gguf":
        tiny.write_gguf(
            tmp_path / "m", twin := tiny.llama(), lambda _: gguf.GGMLQuantizationType.Q4_0
        )
    else:
        twin = write_packed(tmp_path / "m", method)
    expected = train(twin, tmp_path / "a", target_modules=[*LAYERS, "lm_head"])
    assert error_of(tmp_path / "m", tmp_path / "a", expected) < 0.01  # of bfloat16
    assert error_of(tmp_path / "m", tmp_path / "a", expected, "cpu") < 0.08


def test_quantizing_leaves_the_adapters_alone(tiny_folder, trained):
    def added(graph):
        masks = [op.table for op in ops.matrix_users(graph) if getattr(op, "by", "") == "adapters"]
        matmuls = [op.matrix for op in ops.in_order(graph) if getattr(op, "keeps_floats", False)]
        return np.concatenate([matrix.dequantize() for matrix in masks + matmuls], None)

    graph = partial(graph_of, tiny_folder, *trained[0].values())
    assert np.array_equal(added(graph(quant="q4")), added(graph()))
    ours = logits_of(graph(quant="q8"), [0, 1, 2], "cpu")
    assert tiny.error(ours, np.stack([*trained[1].values()])) < 0.05


def test_a_fused_layers_adapter_fits_a_model_that_stores_its_parts(tmp_path):
    (model := model_of("phi3")).save_pretrained(tmp_path / "m")
    tensors = load_file(path := tmp_path / "m/model.safetensors")
    parts = {"qkv": {"q": 64, "k": 32, "v": 32}, "gate_up": {"gate": 160, "up": 160}}
    for fused, widths in parts.items():
        for name in [name for name in tensors if fused in name]:
            for part, rows in zip(widths, tensors.pop(name).split([*widths.values()]), strict=True):
                tensors[name.replace(fused, part)] = rows.clone()
    save_file(tensors, path)
    assert error_of(tmp_path / "m", tmp_path / "a", train(model, tmp_path / "a")) < 1e-4


def test_separate_layers_adapters_fit_a_model_that_fuses_them(folder, trained):
    tensors = load_file(folder / "model.safetensors")
    for fused, parts in {"qkv": "qkv", "gate_up": ("gate", "up")}.items():
        for name in [name for name in tensors if f".{parts[0]}_proj" in name]:
            rows = [tensors.pop(name.replace(f".{parts[0]}_", f".{part}_")) for part in parts]
            tensors[name.replace(f".{parts[0]}_", f".{fused}_")] = torch.cat(rows)
    save_file(tensors, folder / "model.safetensors")
    ours = logits_of(graph_of(folder, *trained[0].values()), [0, 1, 2])
    assert tiny.error(ours, np.stack([*trained[1].values()])) < 1e-4


@pytest.mark.parametrize("name", ["phi3", "qwen3_5_text", "llama-fused", "gemma4_text-fused"])
def test_an_adapter_fits_the_converters_gguf(tmp_path, name):
    path, model = specimen(name)
    expected = train(model, tmp_path, exact_in=torch.bfloat16, lora_alpha=8)  # the layers' type
    assert error_of(path, tmp_path, expected) < 1e-4


def test_layers_share_masks_and_siblings_share_matmuls(tmp_path, adapter):
    model = tiny.write_gguf(tmp_path / "m", tiny.llama(), lambda _: gguf.GGMLQuantizationType.Q8_0)
    users = ops.matrix_users(optimize(graph_of(model, adapter)))
    assert [op.by for op in users if isinstance(op, ops.Embed)] == ["tokens", "adapters"]
    # In each layer, four matmuls of the model, four down and seven up; and then the head.
    assert sum(isinstance(op, ops.Linear) for op in users) == 2 * (4 + 4 + 7) + 1


def test_an_adapted_head_and_embedding_are_still_the_models_own(tiny_folder, trained):
    plan = LoadPlan(tiny_folder, LoadOptions(lora=trained[0]["b"]))
    model, taken = plan.model, plan.checkpoint.weights.taken
    assert model.head.matrix is taken["lm_head.weight"]
    assert model.embedding.table is taken["model.embed_tokens.weight"]
    assert {model.head, model.embedding, *model.blocks} < set(ops.in_order(plan.graph))


@pytest.mark.parametrize("name", [WEIGHTS, "adapter_config.json"])
def test_a_file_stands_for_its_folder(tiny_folder, trained, name):
    assert error_of(tiny_folder, trained[0]["a"] / name, trained[1]["a"]) < 1e-4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"target_parameters": ["experts.down_proj"]}, "sets target_parameters"),
        ({"use_next_years_variant": True}, "sets use_next_years_variant"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights"),
        ({"peft_type": "IA3"}, "sets peft_type"),
        ({"r": 8}, "a rank of 8, and the tensors 4"),
        ({"lora_alpha": "6"}, "its lora_alpha"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern is malformed"),
    ],
)
def test_settings_that_are_not_followed_are_refused(tiny_folder, adapter, changes, message):
    tiny.edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(TreadleError, match=message):
        graph_of(tiny_folder, adapter)


def pair(module, inputs=64, outputs=64):
    return {f"{module}.lora_A.weight": (4, inputs), f"{module}.lora_B.weight": (outputs, 4)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (pair(QUERIES, inputs=96), "has the shapes"),
        (pair(QUERIES, outputs=32), "has the shapes"),
        ({f"{QUERIES}.lora_A.weight": (5, 64)}, "has the shapes"),
        (pair(QUERIES.replace("0", "2")), r"layers\.2.* no linear layer"),
        (pair("model.norm"), "no linear layer"),
        (pair("model.layers.0.mlp.experts.0.up_proj"), "routed experts"),
        ({"lm_head.lora_A.weight": (4, 64)}, "only one of"),
        ({f"{QUERIES}.base_layer.bias": (64,)}, "trained bias"),
        ({f"{QUERIES}.lora_magnitude_vector": (64,)}, "lora_magnitude_vector.* no place"),
        ({"lm_head.weight": (203, 64)}, "replaces all of lm_head"),
        ({"model.norm.weight": (64,)}, "replaces all of model.norm"),
        ({"lm_head.weight": (205, 64)}, r"shape \(205, 64\)"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tiny_folder, adapter, shapes, message):
    tensors = {name: torch.ones(shape) for name, shape in shapes.items()}
    save_file(load_file(adapter / WEIGHTS) | tensors, adapter / WEIGHTS)
    with pytest.raises(TreadleError, match=message):
        graph_of(tiny_folder, adapter)


@pytest.mark.parametrize("number", [np.nan, 1e30])
def test_an_adapter_that_would_spoil_other_rows_is_refused(tiny_folder, adapter, number):
    tensors = load_file(adapter / WEIGHTS)
    tensors[f"{QUERIES}.lora_A.weight"][3, 5] = number
    save_file(tensors, adapter / WEIGHTS)
    with pytest.raises(TreadleError, match="huge or not finite"):
        graph_of(tiny_folder, adapter)


def test_a_model_is_no_adapter(tiny_folder):
    with pytest.raises(TreadleError, match=r"has no adapter_config\.json"):
        graph_of(tiny_folder, tiny_folder)


def train_rwkv(folder, version, tensors, seed=1):
    """Saves an adapter for an alpha of 6, with all norms and time tensors. Gives the logits."""
    torch.manual_seed(seed)
    saved, merged = {}, dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(("key.weight", "value.weight", "receptance.weight", "head.weight")):
            down, up = torch.randn(4, tensor.shape[1]) / 10, torch.randn(len(tensor), 4) / 10
            saved |= {name.replace("weight", "lora_A"): down, name.replace("weight", "lora_B"): up}
            merged[name] = tensor + 6 / 4 * up @ down
        elif "ln" in name or not name.endswith(".weight"):
            saved[name] = merged[name] = tensor * (1 - torch.rand_like(tensor) / 2)
    rwkvs.write_pth(folder / f"lora{seed}.pth", saved)
    return rwkvs.judged(rwkvs.write_pth(folder / "merged.pth", merged), version, TOKENS)


@pytest.mark.parametrize(
    ("version", "device"),
    breadth(
        [("7", "reference")],
        [*((version, "reference") for version in rwkvs.VERSIONS), ("4", "cpu")]
        + [(version, device) for version in "67" for device in list(ROUNDING)[1:]],
    ),
)
def test_rwkv_adapters_match_merged_weights(tmp_path, version, device):
    tensors = rwkvs.checkpoint(version, layers=2)
    model = rwkvs.write_pth(tmp_path / "m.pth", tensors)
    expected = {str(n): train_rwkv(tmp_path, version, tensors, n) for n in (1, 2)}
    adapters = {name: f"{tmp_path}/lora{name}.pth:6" for name in expected}
    expected[None] = rwkvs.judged(model, version, TOKENS)
    ours = logits_of(graph_of(model, *adapters.values()), [1, 2, 0], device)
    assert tiny.error(ours, np.stack([*expected.values()])) < ROUNDING[device]


@pytest.mark.parametrize(
    ("version", "write"),
    breadth(
        [("6", rwkvs.write_gguf)],
        [("4", lambda path, _, tensors: rwkvs.write_bin(path, tensors)), ("7", rwkvs.write_folder)],
    ),
)
def test_an_rwkv_adapter_fits_its_model_in_any_format(tmp_path, version, write):
    tensors = rwkvs.checkpoint(version)
    model, expected = (
        write(tmp_path / "m", version, tensors),
        train_rwkv(tmp_path, version, tensors),
    )
    assert error_of(model, f"{tmp_path}/lora1.pth:6.0", expected) < 1e-4


@pytest.mark.parametrize(
    ("alpha", "extra", "message"),
    [
        ("", {}, r"does not record its alpha.*a\.pth:32"),
        (":8", {"emb.weight": torch.ones(203, 64)}, "replaces all of emb"),
        (":8", {"blocks.0.att.time_state": torch.ones(4, 16, 16)}, "time_state.* no place"),
        (":8", {"blocks.0.ln1.bias": torch.ones(32)}, r"shape \(1, 32\)"),
    ],
)
def test_rwkv_adapters_that_cannot_be_followed_are_refused(tmp_path, alpha, extra, message):
    model = rwkvs.write_pth(tmp_path / "m.pth", rwkvs.checkpoint("6"))
    tensors = {name: torch.ones(shape) for name, shape in pair("blocks.0.att.key").items()}
    rwkvs.write_pth(tmp_path / "a.pth", tensors | extra)
    with pytest.raises(TreadleError, match=message):
        graph_of(model, f"{tmp_path}/a.pth{alpha}")
