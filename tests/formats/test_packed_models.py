"""Whole checkpoints, laid out as the quantizers write them."""

import json
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import product

import numpy as np
import packed
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support import tiny
from support.breadth import by_default
from support.families import model_of
from support.ties import without_ties
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from treadle import LLM, Sampling, TreadleError, read_matrix
from treadle.backends import backend_for
from treadle.graph import ops
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions

TOKENS = tiny.some_tokens(40)
ROUNDING = {"reference": 1e-5, "cpu": 0.08} | ({"cuda": 6e-3} if find_spec("triton") else {})
SHARDS = [f"output-0000{n}-of-00002.safetensors" for n in (1, 2)]
# The layers' format, and that of the head and the embedding where those are not floats.
FORMATS = {
    "exl3": (packed.exl3, partial(packed.exl3, bits=6, codebook="mcg"), packed.exl3_table),
    "exl2": (packed.exl2, partial(packed.exl2, mix=[(0.1, 8, 32), (1, 6, 128)]), None),
    "gptq": (packed.gptq, None, None),
    "awq": (packed.awq, None, None),
    "fp8": (packed.fp8, packed.fp8, None),
    "mxfp4": (packed.mxfp4, None, None),
}


def write(folder, method, slices=1, **changes):
    """A tied model with biases. Gives its twin of floats."""
    sizes = {"hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 1}
    twin = tiny.llama(**sizes | {"attention_bias": True} | changes)
    rng, (layer, head, table) = np.random.default_rng(0), FORMATS[method]
    folder.mkdir()
    tensors = {}

    def store(prefix, weight, make):
        tensors.update(own := packed.named(prefix, make(rng, *weight.shape)))
        save_file(own, path := folder.parent / "layer.safetensors")
        weight.copy_(torch.tensor(read_matrix(path, prefix).as_shape(*weight.shape).dequantize()))

    for name, tensor in twin.named_parameters():
        prefix = name.removesuffix(".weight")
        make = {"lm_head": head, "model.embed_tokens": table}.get(prefix, layer)
        if tensor.ndim == 1 or not make:
            length = packed.padded(len(tensor), 128 if method == "exl3" and "bias" in name else 1)
            tensors[name] = np.resize(tensor.numpy(), (length, *tensor.shape[1:]))
        elif "mlp" in name and slices > 1:
            for index, part in enumerate(tensor.chunk(slices, int("down" in name))):
                store(f"{prefix}.slice.{index}", part, make)
        else:
            store(prefix, tensor, make)
    config = twin.config.to_dict() | {"tie_word_embeddings": bool(head)}
    config["quantization_config"] = {"quant_method": method, "group_size": 32}
    packed.write_checkpoint(folder, config, tensors, SHARDS)
    stale = {"weight_map": {"lm_head.weight": "model-00004-of-00004.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    save_file({"input_ids": np.zeros((2, 8), np.int64)}, folder / "cal_data.safetensors")
    return twin


@pytest.mark.parametrize(
    ("method", "device"),
    by_default(
        list(product(FORMATS, ROUNDING)),
        *product(FORMATS, ["reference"]),
        *product(["exl3", "gptq", "fp8"], ["cpu"]),  # other tests run EXL2 and MXFP4 there
    ),
)
def test_a_checkpoint_matches_its_twin_of_floats(tmp_path, method, device):
    twin = write(tmp_path / "m", method)
    graph = LoadPlan(tmp_path / "m", LoadOptions()).graph
    ours = tiny.run_graph(graph, TOKENS, device, cuts=[36, 37])
    assert tiny.error(ours, tiny.judged(twin, TOKENS)) < ROUNDING[device]
    assert not any(span._held is not None for m in ops.matrices(graph) for span in m.spans)


@pytest.mark.parametrize("method", by_default(FORMATS, "gptq"))
def test_a_checkpoint_generates_as_its_twin_and_the_same_in_any_steps(tmp_path, method):
    write(tmp_path / "m", method).save_pretrained(tmp_path / "twin")

    def tokens(name, **options):
        with LLM(tmp_path / name, **options) as llm:
            results = llm.generate([TOKENS, TOKENS[:3]], Sampling(seed=1), max_tokens=12)
            return [each.tokens for each in results], llm.session().feed(TOKENS).logits.tolist()

    assert tokens("m", device="reference")[0] == tokens("twin", device="reference")[0]
    assert tokens("m", device="cpu", chunk_size=1) == tokens(
        "m", device="cpu", fast_safetensors=True
    )


@pytest.mark.parametrize("device", ROUNDING)
@pytest.mark.parametrize("method", by_default(FORMATS, "gptq"))
@pytest.mark.parametrize("part", [".experts.", "_proj"], ids=["experts", "latent"])
def test_quantized_parts_match_their_twins(tmp_path, part, method, device):
    rng, is_latent = np.random.default_rng(0), part == "_proj"
    sizes = {"q_lora_rank": 64, "v_head_dim": 16, "kv_lora_rank": 96, "qk_rope_head_dim": 32}
    family, sizes = ("deepseek_v3", sizes) if is_latent else ("mixtral", {})
    model = model_of(family, num_hidden_layers=1, intermediate_size=96, **sizes)
    if is_latent:  # random codes make sharp attention, in which int8's errors are a matter of luck
        model.model.layers[0].self_attn.q_a_layernorm.weight.data /= 2
    model.save_pretrained(tmp_path / "twin")
    floats = load_file(tmp_path / "twin/model.safetensors")
    tensors = {name: tensor for name, tensor in floats.items() if part not in name}
    for name in sorted(floats.keys() - tensors.keys()):
        prefix, shape = name.removesuffix(".weight"), floats[name].shape
        layer = FORMATS[method][0](rng, *shape)
        layer |= {
            key: rng.permutation(layer[key]) for key in (".g_idx", ".q_invperm") if key in layer
        }
        save_file(own := packed.named(prefix, layer), tmp_path / "layer.safetensors")
        floats[name] = (
            read_matrix(tmp_path / "layer.safetensors", prefix).as_shape(*shape).dequantize()
        )
        if "kv_b_proj" in name:  # the up-projection is kept in float16
            floats[name] = floats[name].astype(np.float16).astype(np.float32)
        tensors |= own
    save_file(floats, tmp_path / "twin/model.safetensors")
    packed.write_checkpoint(tmp_path / "m", model.config.to_dict(), tensors)
    twin = LoadPlan(tmp_path / "twin", LoadOptions()).graph
    tokens = without_ties(twin, TOKENS, margin=0.02)
    expected = tiny.run_graph(twin, tokens, "reference")
    ours = tiny.run_graph(
        LoadPlan(tmp_path / "m", LoadOptions()).graph, tokens, device, cuts=[36, 37]
    )
    rounding = ROUNDING[device] + 1e-4 * is_latent  # a few weights may round the other way
    assert tiny.error(ours, expected) < rounding


@pytest.mark.parametrize("device", ROUNDING)
def test_gpt_oss_as_it_is_published_matches_transformers(tmp_path, device):
    rng, model = (
        np.random.default_rng(0),
        model_of("gpt_oss", num_hidden_layers=1, layer_types=None),
    )
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors[name].shape
        codes, scales = packed.mxfp4(rng, experts * outputs, inputs).values()
        stored = codes.reshape(experts, outputs, -1, 16), scales.reshape(experts, outputs, -1)
        tensors.pop(name)[:] = convert_moe_packed_tensors(*map(torch.tensor, stored)).float()
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = stored
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    graph = LoadPlan(packed.write_checkpoint(tmp_path, config, tensors), LoadOptions()).graph
    tokens = without_ties(graph, TOKENS, margin=0.02)
    ours = tiny.run_graph(graph, tokens, device, cuts=[36, 37])
    assert tiny.error(ours, tiny.judged(model, tokens)) < ROUNDING[device]


@pytest.mark.usefixtures("wrong_decode")
@pytest.mark.parametrize(
    "test",
    [
        partial(test_quantized_parts_match_their_twins, part=".experts.", method="gptq"),
        partial(test_quantized_parts_match_their_twins, part="_proj", method="gptq"),
        test_gpt_oss_as_it_is_published_matches_transformers,
    ],
    ids=["experts", "latent", "gpt-oss"],
)
def test_a_wrong_decode_step_fails_those_tests(tmp_path, test):
    with pytest.raises(AssertionError):
        test(tmp_path, device="cpu")


def test_a_sliced_mlp_is_the_sum_of_its_slices(tmp_path):
    twin = write(tmp_path / "m", "exl3", slices=2, intermediate_size=256)
    ours = tiny.run_graph(LoadPlan(tmp_path / "m", LoadOptions()).graph, TOKENS, "reference")
    assert tiny.error(ours, tiny.judged(twin, TOKENS)) < 1e-5


@pytest.mark.parametrize("device", [device for device in ROUNDING if device != "reference"])
def test_weights_take_at_most_a_twentieth_more_than_on_disk(tmp_path, device):
    def share(matrix, size):
        x = ops.Embed(tiny.stored(np.zeros((1, matrix.shape[1]), np.float32)))
        sizes = (
            backend_for(device).footprint(g, 1, 1, 1).weights
            for g in (ops.Linear(x, matrix), ops.Linear(x, x.table))
        )
        with_matrix, with_table = sizes
        return (with_matrix - with_table) / size

    layers = [(make, {}) for make, _, _ in FORMATS.values()]
    layers += [(packed.exl3, {"bits": 2.5}), (packed.gptq, {"size": 128, "bits": 3})]
    layers += [(packed.exl2, {"mix": [(0.1, 3, 64), (1, 2, 64)]})]
    for make, options in layers:
        matrix = packed.matrix(tmp_path, make, 128, 4096, **options)
        assert 1 <= share(matrix, sum(span.size for span in matrix.spans)) <= 1.05, (make, options)
    for kind in tiny.GGML_TYPES:
        matrix = tiny.random_matrix(kind, 128, 4096)
        assert 1 <= share(matrix, tiny.random_blocks(kind, 128, 4096).size) <= 1.05, kind


@pytest.mark.parametrize(
    ("method", "suffix", "change", "message"),
    [
        ("exl2", "q_invperm", lambda t: t * 0, "not a permutation"),
        ("exl2", "q_groups", lambda t: t + 3, "impossible numbers of bits"),
        ("exl2", "q_groups", lambda t: t * np.resize([1, 9], len(t)), "does not cut"),
        ("exl2", "q_scale_max", lambda t: t[1:], "does not fit its layer"),
        ("gptq", "g_idx", lambda t: t - 1, "group that is not there"),
        ("gptq", "qzeros", None, "lack the tensor .*qzeros"),
        ("exl3", "mul1", lambda t: t + 2, "unknown multiplier"),
        ("exl3", "trellis", lambda t: t[..., :36], "does not fit its layer"),
        ("fp8", "weight_scale_inv", lambda t: t.repeat(3, 0), "does not fit its layer"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, method, suffix, change, message):
    layer = packed.named("l", FORMATS[method][0](np.random.default_rng(0), 128, 128))
    tensor = layer.pop(f"l.{suffix}")
    layer |= {f"l.{suffix}": np.array(change(tensor), tensor.dtype)} if change else {}
    save_file(layer, tmp_path / "l.safetensors")
    with pytest.raises(TreadleError, match=message):
        read_matrix(tmp_path / "l.safetensors", "l")


@pytest.mark.parametrize(
    ("method", "setting"), [("gptq", {"checkpoint_format": "marlin"}), ("awq", {"version": "gemv"})]
)
def test_another_packing_is_refused_by_name(tmp_path, method, setting):
    write(tmp_path / "m", method, num_hidden_layers=1)
    (tmp_path / "m/quantize_config.json").write_text(json.dumps(setting))
    with pytest.raises(TreadleError, match=f"packed for {min(setting.values())}"):
        LLM(tmp_path / "m")


@pytest.mark.parametrize("device", [device for device in ROUNDING if device != "reference"])
def test_a_wrapped_head_needs_room_only_for_the_outputs(tmp_path, device):
    def working(method):
        write(tmp_path / method, method, vocab_size=8192, num_hidden_layers=1)
        return LoadPlan(
            tmp_path / method, LoadOptions(device=device, chunk_size=4096, max_batch=8)
        ).footprint.working

    assert working("exl3") - working("awq") < 4 * 4096 * 8192 / 2


@pytest.mark.parametrize("device", ROUNDING)
def test_exl3_keeps_small_and_large_inputs(tmp_path, device):
    matrix = packed.matrix(tmp_path, packed.exl3, 128, 2048)
    x = np.random.default_rng(0).standard_normal((2, 2048), "f4") * np.float32([[1e-3], [1e4]])
    ours = tiny.run_graph(ops.Linear(ops.Embed(tiny.stored(x)), matrix), [0, 1], device)
    assert tiny.error(ours, x @ matrix.dequantize().T) < min(ROUNDING[device], 0.012)


@pytest.fixture(scope="module", params=by_default(FORMATS, "gptq"))
def victim(request, tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("mutated") / "m", request.param, num_hidden_layers=1)
    return folder / SHARDS[0], (folder / SHARDS[0]).read_bytes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=60)
@given(data=st.data())
def test_a_mutated_layer_is_refused_or_runs(victim, data):
    """The header stays well formed, so that each change reaches the layer's own checks."""
    path, content = victim
    size = int.from_bytes(content[:8], "little")
    header, body = json.loads(content[8 : 8 + size]), bytearray(content[8 + size :])
    entry = header[data.draw(st.sampled_from(sorted(header)))]
    start, stop = entry["data_offsets"]
    match data.draw(st.sampled_from(["bytes", "permute", "halve", "type"])):
        case "bytes":
            body[data.draw(st.integers(start, stop - 1))] = data.draw(st.integers(0, 255))
        case "permute":
            entry["shape"] = data.draw(st.permutations([*entry["shape"], 1]))[1:]
        case "halve":
            entry["shape"][:1] = [n // 2 for n in entry["shape"][:1]]
            entry["data_offsets"][1] = (start + stop) // 2
        case "type":
            entry["dtype"] = data.draw(
                st.sampled_from(["I32", "F32", "I16", "F16", "U8", "F8_E4M3"])
            )
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)
    with suppress(TreadleError), LLM(path.parent, device="cpu", length=64, chunk_size=8) as llm:
        assert np.isfinite(llm.session().feed([1, 2, 3]).logits).all()
