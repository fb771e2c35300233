"""Every family against transformers, and under the engine."""

import json
import unicodedata
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import tiny
from support.families import ALIASES, FAMILIES, WINDOW, breadth, model_of
from support.ties import without_ties
from transformers import AutoModelForCausalLM

from treadle import LLM, Sampling, TreadleError
from treadle.backends.kv_cache import PAGE
from treadle.formats.gguf.header import read_header
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

TOKENS = tiny.some_tokens(340)  # past a window, a page, and a span of the softmax
ROUNDING = {"reference": 1e-4, "cpu": 5e-3} | ({"cuda": 0.02} if find_spec("triton") else {})
SEEDED = Sampling(temperature=1, seed=2)


def logits_of(path, tokens=TOKENS, device="reference", **options):
    return tiny.run_graph(LoadPlan(path, LoadOptions()).graph, tokens, device, **options)


@pytest.fixture(scope="module", params=breadth(["gemma4_text experts", "qwen3_next"], FAMILIES))
def saved(request, tmp_path_factory):
    model, folder = model_of(request.param), tmp_path_factory.mktemp("family")
    model.save_pretrained(folder)
    tokens = without_ties(LoadPlan(folder, LoadOptions()).graph, TOKENS, margin=0.01)
    return folder, tokens, tiny.judged(model, tokens)


@pytest.mark.parametrize("device", ROUNDING)
def test_a_family_matches_transformers(saved, device):
    folder, tokens, expected = saved
    count = 150 if device == "cuda" else len(tokens)  # the interpreter is slow
    ours = logits_of(folder, tokens[:count], device, cuts=[count - 12, count - 11])
    assert tiny.error(ours, expected[:count]) < ROUNDING[device]


@pytest.mark.usefixtures("wrong_decode")
def test_a_wrong_decode_step_fails_that_test(saved):
    with pytest.raises(AssertionError):
        test_a_family_matches_transformers(saved, "cpu")


def test_any_steps_give_the_same_bits_on_the_cpu(saved):
    prompts, results = [TOKENS, TOKENS[:1], TOKENS[100:180]], []
    for options in ({"chunk_size": 1, "threads": 1}, {"chunk_size": 50}, {"cache_size": 384}):
        with LLM(saved[0], device="cpu", length=384, **options) as llm:
            replies = [each.tokens for each in llm.generate(prompts, SEEDED, max_tokens=9, n=2)]
            results.append((replies, llm.session().feed(TOKENS).logits.tolist()))
    assert results[0] == results[1] == results[2]


def test_forks_and_saved_sessions_go_on_without_reading_again(saved, tmp_path, rows_run):
    with LLM(saved[0], device="cpu", chunk_size=64, draft=None, prefix_cache=0) as llm:
        expected = llm.generate(TOKENS, SEEDED, max_tokens=60).tokens
        session = llm.session().feed(TOKENS)
        session.save(tmp_path / "s")
        rows_run.clear()
        for each in (session.fork(), llm.session(tmp_path / "s"), session):
            assert each.generate(SEEDED, max_tokens=60).tokens == expected
        assert set(rows_run) == {1}


@pytest.mark.parametrize("device", ROUNDING)
def test_a_saved_page_holds_nothing_of_other_sequences(tmp_path, device):
    model_of("qwen2").save_pretrained(tmp_path)
    files = []
    for earlier in ([1] * 40, [2] * 60):
        with LLM(tmp_path, device=device, chunk_size=64) as llm:
            llm.generate(earlier, max_tokens=1)
            llm.session().feed(TOKENS[:7]).save(tmp_path / "s")
            assert llm.session(tmp_path / "s").generate(max_tokens=1).cached_tokens == 7
        files.append({name: each.tobytes() for name, each in load_file(tmp_path / "s").items()})
    assert files[0] == files[1]


def test_sliding_layers_keep_only_their_window(tmp_path):
    model_of("mistral", max_position_embeddings=8192).save_pretrained(tmp_path)
    with LLM(tmp_path, device="cpu", chunk_size=64, prefix_cache=0) as llm:
        llm.session().feed(tiny.some_tokens(5000)).generate(max_tokens=200)
        full, windowed = tiny.backend_of(llm).caches
        assert full.size == 0
        most = (WINDOW + 64) // PAGE + 4  # two are to go back to
        assert np.count_nonzero(windowed.any(1)) <= most


@pytest.mark.exhaustive
def test_experts_one_group_wide_are_quantized_while_loading(tmp_path):
    (model := model_of("qwen3_moe")).save_pretrained(tmp_path)
    graph = LoadPlan(tmp_path, LoadOptions(quant="q8")).graph
    tokens = without_ties(graph, TOKENS[:80], margin=0.05)
    ours = tiny.run_graph(graph, tokens, cuts=[76, 77])
    assert tiny.error(ours, tiny.judged(model, tokens)) < 0.05


def test_the_number_of_experts_can_be_changed(tmp_path):
    model_of("mixtral").save_pretrained(tmp_path)
    expected = tiny.judged(model_of("mixtral", num_experts_per_tok=3), TOKENS)[-1]
    with LLM(tmp_path, device="reference", experts_per_token=3) as llm:
        assert tiny.error(llm.session().feed(TOKENS).logits, expected) < 1e-4
    with pytest.raises(TreadleError, match="4 or less"):
        LLM(tmp_path, experts_per_token=5)


def test_latent_attention_with_plain_queries_and_rope_on_halves(tmp_path):
    model = model_of("deepseek_v3", rope_interleave=False)
    model.config.q_lora_rank, model.config.rms_norm_eps = None, 0.1
    (model := tiny.randomized(type(model)(model.config))).save_pretrained(tmp_path)
    assert tiny.error(logits_of(tmp_path), tiny.judged(model, TOKENS)) < 1e-4


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_a_family_trained_with_yarn_keeps_it_at_any_length(tmp_path, family):
    (model := model_of(family)).save_pretrained(tmp_path)
    with LLM(tmp_path, device="reference", length=100) as llm:
        logits = llm.session().feed(TOKENS[:90]).logits
    assert tiny.error(logits, tiny.judged(model, TOKENS[:90])[-1]) < 1e-4


@pytest.mark.parametrize(("length", "count"), [(None, 40), (500, 450)])
def test_longrope_is_right_for_short_sequences_unless_long_ones_are_asked_for(
    tmp_path, length, count
):
    (model := model_of("phi3")).save_pretrained(tmp_path)
    tokens = tiny.some_tokens(count)
    with LLM(tmp_path, device="reference", length=length) as llm:
        assert llm.length == (length or 400)
        assert tiny.error(llm.session().feed(tokens).logits, tiny.judged(model, tokens)[-1]) < 1e-4


@pytest.mark.parametrize("family", [*FAMILIES, *ALIASES])
def test_every_model_definition_matches_transformers(tmp_path, family):
    (model := model_of(family)).save_pretrained(tmp_path)
    assert tiny.error(logits_of(tmp_path), tiny.judged(model, TOKENS)) < 1e-4


def test_gemma_3_as_it_was_first_published(tmp_path):
    (model := model_of("gemma3_text")).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for name in ("rope_parameters", "layer_types", "hidden_activation", "tie_word_embeddings"):
        del config[name]
    config["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": config})
    )
    assert tiny.error(logits_of(tmp_path), tiny.judged(model, TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("gemma4_text large", "rope_parameters"),
        ("gemma4_unified_text", "sliding_window"),
        ("gpt_oss", "rope_parameters"),
    ],
)
def test_a_setting_that_is_left_out_has_its_usual_value(tmp_path, family, setting):
    (model := model_of(family, **{setting: None})).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config[setting]
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokens = tiny.some_tokens(530)  # past the usual window of Gemma 4's other type
    assert tiny.error(logits_of(tmp_path, tokens), tiny.judged(model, tokens)) < 1e-3


@pytest.mark.exhaustive
def test_gpt2_with_its_real_weights():
    name, text = "openai-community/gpt2", "The capital of France is Paris, and the capital of"
    with LLM(name, device="cpu") as llm:
        session = llm.session().feed(text)
        expected = tiny.judged(AutoModelForCausalLM.from_pretrained(name), session.tokens)[-1]
        assert abs(session.logits - expected).max() < 0.02


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [
        ("glm4_moe", "n_group", 5),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("qwen3", "layer_types", ["chunked_attention"] * 2),
        ("nemotron_h", "time_step_limit", [0.1, 1.0]),
        ("qwen3", "is_causal", False),
        ("lfm2", "conv_L_cache", 10**6),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, family, setting, value):
    model_of(family).save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "config.json", **{setting: value})
    with pytest.raises(TreadleError, match=setting):
        LLM(tmp_path)


@pytest.mark.parametrize(
    "name", ["gemma-4", "qwen35", "qwen2", "phi-3", "gpt-2", "llama-bpe", "llama-spm"]
)
def test_a_ggufs_vocabulary_gives_the_originals_ids(llama_cpp, name):
    path = llama_cpp / f"models/ggml-vocab-{name}.gguf"
    tokenizer = tokenizer_from_gguf(read_header(path)[0])
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, ids in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=False):
        if unicodedata.is_normalized("NFC", text):  # llama.cpp's cases leave that step out
            assert tokenizer.encode(text, add_bos=False) == list(map(int, ids.split()))
        assert tokenizer.decode(map(int, ids.split())) == text
