"""Every family's GGUF, as llama.cpp's converter wrote it, against transformers."""

import gguf
import numpy as np
import pytest
from support import tiny
from support.families import FAMILIES, GGUF_SPECIMENS, specimen

from treadle import TreadleError
from treadle.formats.gguf import architectures
from treadle.load.plan import LoadPlan
from treadle.models import ARCHITECTURES
from treadle.options import LoadOptions

TOKENS = tiny.some_tokens(50)  # past the specimens' windows
NAMES = sorted(path.name for path in GGUF_SPECIMENS.iterdir())
ONE = np.ones(1, np.float32)


def logits_of(path):
    return tiny.run_graph(LoadPlan(path, LoadOptions()).graph, TOKENS, "reference", cuts=[48, 49])


def rewritten(source, path, settings=(), change=lambda tensors: tensors):
    """A copy in float32, with other tensors or settings. A setting of None is left out."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    own = {n: f.contents() for n, f in reader.fields.items() if n.startswith(f"{architecture}.")}
    own |= {f"{architecture}.{name}": value for name, value in dict(settings).items()}
    writer = gguf.GGUFWriter(path, architecture)
    for name, value in own.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    tensors = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    for name, tensor in change(tensors).items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_every_family_has_a_specimen():
    assert {family.replace(" ", "-") for family in FAMILIES} <= set(NAMES)
    types = {name.split("-")[0] for name in NAMES}
    assert {name for name in ARCHITECTURES if not name.startswith("rwkv")} <= types


@pytest.mark.parametrize("name", NAMES)
def test_the_converters_gguf_matches_transformers(name):
    path, model = specimen(name)
    assert tiny.error(logits_of(path), tiny.judged(model, TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("name", "settings", "extra"),
    [
        ("qwen3", {}, ["blk.0.attn_k.k_scale", "blk.0.attn_v.v_scale", "blk.1.ffn_up.input_scale"]),
        ("llama", {}, ["blk.0.attn_rot_embd"]),
        (
            "glm4_moe",
            {"block_count": 3, "nextn_predict_layers": 1},
            ["blk.2.nextn.eh_proj.weight", "blk.2.attn_q.weight"],
        ),
    ],
    ids=["rounding scales", "frequencies", "mtp"],
)
def test_a_tensor_of_no_use_for_text_is_left_alone(tmp_path, name, settings, extra):
    source = GGUF_SPECIMENS / name / "m.gguf"
    path = rewritten(source, tmp_path / "m", settings, lambda own: own | dict.fromkeys(extra, ONE))
    assert np.array_equal(logits_of(path), logits_of(source))


@pytest.mark.parametrize(
    "extra", ["blk.0.attn_q.scale", "blk.1.post_attention_norm.weight", "token_embd_norm.weight"]
)
def test_a_tensor_that_would_change_the_logits_is_refused(tmp_path, extra):
    source, ones = GGUF_SPECIMENS / "qwen3/m.gguf", np.ones(16, np.float32)
    path = rewritten(source, tmp_path / "m", change=lambda own: own | {extra: ones})
    with pytest.raises(TreadleError, match=r"q_proj\.scale" if "scale" in extra else extra):
        logits_of(path)


@pytest.mark.parametrize(
    ("name", "setting", "value", "message"),
    [
        ("qwen3", "attention.causal", False, "is_causal"),
        ("mistral3", "attention.temperature_scale", 0.1, "original_max_position_embeddings"),
        ("deepseek_v3", "attention.temperature_scale", 0.1, "temperature_scale"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(tmp_path, name, setting, value, message):
    path = rewritten(GGUF_SPECIMENS / name / "m.gguf", tmp_path / "m", {setting: value})
    with pytest.raises(TreadleError, match=message):
        logits_of(path)


def test_mixtral_with_a_tensor_for_each_expert(tmp_path):
    def unstacked(tensors):
        for name in [name for name in tensors if "_exps" in name]:
            experts = enumerate(tensors.pop(name))
            tensors |= {name.replace("_exps", f".{number}"): each for number, each in experts}
        return tensors

    source = GGUF_SPECIMENS / "mixtral/m.gguf"
    path = rewritten(source, tmp_path / "m", change=unstacked)
    assert np.array_equal(logits_of(path), logits_of(source))


@pytest.mark.parametrize("pattern", [3, [True, True, False] * 2], ids=["period", "list"])
def test_a_gemmas_own_pattern_of_sliding_layers(tmp_path, pattern):
    source, model = specimen("gemma3_text")
    model.config.layer_types = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    (twin := type(model)(model.config).eval()).load_state_dict(model.state_dict())
    path = rewritten(source, tmp_path / "m", {"attention.sliding_window_pattern": pattern})
    assert tiny.error(logits_of(path), tiny.judged(twin, TOKENS)) < 1e-4


def test_a_gemma_2_gguf_that_records_no_window():
    sizes = {"block_count": 2, "embedding_length": 8}
    sizes |= {"attention.head_count": 2, "attention.key_length": 4}
    assert architectures.config_of("gemma2", sizes, {}, [])["sliding_window"] == 4096


@pytest.mark.parametrize(("experts", "groups"), [(256, (8, 4)), (64, (1, 1))])
def test_a_deepseek_gguf_that_records_no_groups(experts, groups):
    sizes = {"block_count": 1, "rope.dimension_count": 64, "expert_count": experts}
    sizes |= {f"attention.{name}": 192 for name in ("key_length", "value_length", "kv_lora_rank")}
    config = architectures.config_of("deepseek2", sizes, {}, [])
    assert (config["n_group"], config["topk_group"]) == groups
