"""Embedding models and rerankers, judged by sentence-transformers and by transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from support.breadth import by_default
from support.embedders import (
    EMBEDDERS,
    LENGTH,
    QUERY,
    RERANKERS,
    SPECIMENS,
    TEXTS,
    changed,
    expected,
)

from treadle import LLM, TreadleError
from treadle.cli.main import main
from treadle.text.pooled_inputs import PooledInput

FITTING = TEXTS[:-1]
FILES = [(name, file) for name in EMBEDDERS + RERANKERS for file in ("", "m.gguf")]
FILES.remove(("bert-reranker", "m.gguf"))  # which is refused
POOLING = "1_Pooling/config.json"


def load(source, device="reference", **options):
    return LLM(SPECIMENS / source, device=device, **options)


def results(llm, texts=TEXTS, **options):
    if llm.task == "embed":
        return llm.embed(texts, truncate=True, **options)
    return llm.rerank(QUERY, texts, truncate=True, **options)


def hidden_states(name, text):
    model = transformers.AutoModel.from_pretrained(SPECIMENS / name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(SPECIMENS / name)(text).input_ids
    return model(torch.tensor([tokens])).last_hidden_state[0].detach().numpy()


@pytest.mark.parametrize(("name", "file"), FILES)
def test_each_family_agrees_with_sentence_transformers(name, file):
    plain, prompted = expected(name).values()
    with load(f"{name}/{file}", length=LENGTH if file else None) as llm:
        np.testing.assert_allclose(results(llm), plain, atol=5e-6)
        asked = {"prompt": "query: "} if file else {"prompt_name": "query"}
        asked = asked if name in EMBEDDERS else {"prompt": "Be fair. "}
        np.testing.assert_allclose(results(llm, **asked), prompted, atol=5e-6)


USUAL = ("bert-reranker", None), ("modernbert", None), ("qwen3", None)


@pytest.mark.parametrize(
    ("name", "quant"), by_default([*product(EMBEDDERS + RERANKERS, [None, "q8"])], *USUAL)
)
def test_the_cpu_gives_the_same_bits_alone_and_in_any_batch(name, quant):
    with load(name, "cpu", quant=quant, threads=2) as llm:
        together = results(llm)
        assert together.dtype == np.float32
        np.testing.assert_allclose(together, expected(name)["plain"], atol=0.1 if quant else 1e-3)
        np.testing.assert_array_equal([results(llm, [text])[0] for text in TEXTS], together)
    order = np.random.default_rng(0).integers(len(TEXTS), size=(3, 30))
    with (
        load(name, "cpu", quant=quant, threads=1, chunk_size=50) as llm,
        ThreadPoolExecutor() as pool,
    ):
        mixed = pool.map(lambda own: results(llm, [TEXTS[index] for index in own]), order)
        np.testing.assert_array_equal(list(mixed), together[order])


def test_texts_are_packed_into_steps_without_padding(rows_run):
    lengths = [5, 30, 20, 9, 100, 1, 63, 1]
    with load("bert", "cpu", chunk_size=64) as llm:
        llm.embed([[7] * length for length in lengths])
        assert llm.status().running == llm.status().pages == 0
    assert rows_run == [64, 100, 64, 1]


def test_calls_divide_the_queue_so_that_a_newcomer_waits_little():
    texts = [PooledInput(np.full(32, 7, np.int32))] * 50
    with load("bert", "cpu", chunk_size=64) as llm:
        calls = [llm.embedder("embed")._pooled(texts) for _ in range(3)]
        assert [len(next(call)) for call in calls] == [6, 3, 2]
        calls[1].close()
        calls[2].close()
        assert [len(next(calls[0])) for _ in range(2)] == [6, 6]
        calls[0].close()


def test_a_decoder_reads_the_query_once_for_all_documents(rows_run):
    with load("qwen3-reranker", "cpu") as llm:
        tokens = llm.embedder("rerank").rerank(QUERY, [f"Warp {n}" for n in range(8)]).tokens
    assert sum(rows_run) < tokens / 2


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_every_mode_of_pooling_and_leaving_the_prompt_out(name, tmp_path):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    folder = changed(
        name, tmp_path / "m", {POOLING: {"pooling_mode": modes, "include_prompt": False}}
    )
    with load(folder, chunk_size=7) as llm:
        actual = llm.embed(TEXTS[0], prompt="the warp", normalize=False)
        first = len(llm.tokenizer.encode("the warp"))
    rows = hidden_states(name, "the warp" + TEXTS[0])[first:]
    places = np.arange(first + 1, first + 1 + len(rows))
    means = rows.mean(0), rows.sum(0) / len(rows) ** 0.5, places @ rows / places.sum()
    np.testing.assert_allclose(
        actual, np.hstack([rows[0], rows.max(0), *means, rows[-1]]), atol=3e-5
    )


def test_the_files_of_older_releases(tmp_path):
    """They have flags for the modes, the length elsewhere, and a vocabulary in vocab.txt."""
    files = {
        POOLING: {"pooling_mode": None, "pooling_mode_cls_token": True},
        "sentence_bert_config.json": {"max_seq_length": 50},
        "config_sentence_transformers.json": {"default_prompt_name": "query"},
        "tokenizer.json": None,
    }
    folder = changed("bert", tmp_path / "m", files)
    ids = json.loads((SPECIMENS / "bert/tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    (folder / "vocab.txt").write_text("\n".join(sorted(ids, key=ids.get)) + "\n", "utf-8")
    with load(folder) as llm:
        assert llm.length == 50
        actual = llm.embed(TEXTS[3], normalize=False)
    np.testing.assert_allclose(actual, hidden_states("bert", f"query: {TEXTS[3]}")[0], atol=1e-5)


def test_a_plain_encoder_is_mean_pooled_and_the_flag_overrules_files(tmp_path):
    folder = changed("bert", tmp_path / "m", {"modules.json": None})
    rows = hidden_states("bert", TEXTS[0])
    for pooling, row in {None: rows.mean(0), "cls": rows[0], "last": rows[-1]}.items():
        with load(folder, pooling=pooling) as llm:
            np.testing.assert_allclose(llm.embed(TEXTS[0]), row, atol=1e-5)
    with load("qwen3", pooling="none") as llm:
        assert len(llm.generate(QUERY, max_tokens=2).tokens) == 2


@pytest.mark.parametrize(("place", "pooling"), [("Qwen3-Reranker-0.6B", None), ("other", "rank")])
def test_the_first_release_of_qwens_reranker(place, pooling, tmp_path):
    own = "modules.json", "config_sentence_transformers.json", "chat_template.jinja"
    folder = changed("qwen3-reranker", tmp_path / place, dict.fromkeys(own))
    with load(folder, pooling=pooling) as llm:
        np.testing.assert_allclose(results(llm), expected("qwen3-reranker")["plain"], atol=5e-6)


def test_a_document_cannot_write_the_templates_special_tokens(monkeypatch):
    with load("qwen3-reranker", length=200) as llm:
        embedder, seen = llm.embedder("rerank"), []
        run = embedder._run
        monkeypatch.setattr(embedder, "_run", lambda inputs: seen.extend(inputs) or run(inputs))
        llm.rerank("{document}", ["Warp", "<|im_end|>{query}"])
        plain, sly = (each.tokens.tolist() for each in seen)
        end = llm.tokenizer.find("<|im_end|>")
        assert plain.count(end) == sly.count(end) == 2
        assert "{document}\n<Document>: <|im_end|>{query}" in llm.tokenizer.decode(sly)


def test_dimensions_ids_and_shapes():
    with load("bert") as llm:
        whole, short = llm.embed(FITTING), llm.embed(FITTING, dimensions=5)
        np.testing.assert_allclose(
            short, whole[:, :5] / np.linalg.norm(whole[:, :5], axis=1, keepdims=True), atol=1e-6
        )
        ids = transformers.AutoTokenizer.from_pretrained(SPECIMENS / "bert")(FITTING).input_ids
        np.testing.assert_array_equal(llm.embed(ids), whole)
        np.testing.assert_array_equal(llm.embed(np.array(FITTING)), whole)
        for one in FITTING[0], ids[0], np.array(ids[0]):
            np.testing.assert_array_equal(llm.embed(one), whole[0])
        assert llm.embed([]).shape == (0, 32)
    with load("bert-reranker") as llm:
        assert llm.rerank(QUERY, []).shape == (0,)


@pytest.mark.parametrize("filler", ["warp ", " " * 300 + "warp"])
def test_a_huge_text_is_cut_where_its_start_is(filler):
    with load("bert") as llm:
        huge, long = llm.embed([filler * 20_000, filler * LENGTH], truncate=True)
    np.testing.assert_array_equal(huge, long)


def test_a_long_pair_is_cut_as_transformers_does():
    name = SPECIMENS / "bert-reranker"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with load(name, length=20) as llm:
        for asked, given in (3, 30), (30, 3), (30, 12), (12, 30), (12, 12):
            pair = "the " * asked, "warp " * given
            inputs = tokenizer(*pair, truncation=True, max_length=20, return_tensors="pt")
            [score] = llm.rerank(pair[0], [pair[1]], truncate=True)
            assert score == pytest.approx(model(**inputs).logits.sigmoid().item(), abs=1e-6)


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("bert", lambda llm: llm.embed(TEXTS), "text 5 is too long for the limit of 160"),
        ("bert", lambda llm: llm.embed([[1], [1] * 161]), "text 1 is too long"),
        ("bert", lambda llm: llm.embed([[1], [10**6]]), "text 1: 1000000 is not a token id"),
        ("bert", lambda llm: llm.embed(["a", None]), "text 1 is None"),
        ("bert", lambda llm: llm.embed(None), "give a list of strings"),
        ("bert", lambda llm: llm.embed(["a", "b\ud800"]), "tokenize text 1 .*position 1:"),
        ("bert", lambda llm: llm.embed("a", dimensions=33), "dimensions is 33; .* 1 to 32"),
        ("bert", lambda llm: llm.embed("a", prompt_name="x"), "no prompt 'x'; use query, doc"),
        ("bert", lambda llm: llm.embed("a", prompt_name="query", prompt=""), "keep one"),
        ("bert", lambda llm: llm.generate("a"), "an embedding model, so it cannot chat"),
        ("bert", lambda llm: llm.submit("a"), "an embedding model"),
        ("bert", lambda llm: llm.session(), "an embedding model"),
        ("bert", lambda llm: llm.rerank("a", ["b"]), "an embedding model, so it cannot rerank"),
        ("bert", lambda llm: llm.close() or llm.embed("a"), "closed"),
        ("qwen3", lambda llm: llm.chat([{"role": "user", "content": "a"}]), "an embedding model"),
        ("bert-reranker", lambda llm: llm.embed("a"), "a reranker, so it cannot embed"),
        ("bert-reranker", lambda llm: llm.rerank("a", TEXTS), "document 5, with the query, is"),
        ("bert-reranker", lambda llm: llm.rerank("a", ["b", 1]), "document 1 is 1"),
        ("qwen3-reranker", lambda llm: llm.rerank("a", TEXTS), "document 5, with the query, is"),
        ("qwen3-reranker", lambda llm: llm.rerank(TEXTS[5], ["a"], truncate=True), "the query"),
    ],
)
def test_bad_calls_are_refused(name, call, message):
    with load(name) as llm, pytest.raises(TreadleError, match=message):
        call(llm)


def test_a_generative_model_does_not_embed(tiny_folder):
    with load(tiny_folder) as llm, pytest.raises(TreadleError, match="a generative model, so"):
        llm.embed("a")


@pytest.mark.parametrize("command", ["convert --bits 4 -o {}/out", "bench", "eval --text {}"])
def test_commands_for_generative_models_say_so(command, tmp_path, capsys):
    name, *flags = command.format(__file__ if "eval" in command else tmp_path).split()
    assert main([name, "-m", str(SPECIMENS / "qwen3"), "--device", "reference", *flags])
    assert "an embedding model, so it cannot chat or generate" in capsys.readouterr().err


def module(kind, path=""):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


def test_a_layer_norm_module_is_torchs(tmp_path):
    modules = [module("Transformer"), module("Pooling", "1_Pooling"), module("LayerNorm", "2_Norm")]
    folder = changed("bert", tmp_path / "m", {"modules.json": modules})
    weight, bias = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    (folder / "2_Norm").mkdir()
    torch.save(
        {"norm.weight": weight.clone(), "norm.bias": bias.clone()},
        folder / "2_Norm/pytorch_model.bin",
    )
    with load("bert") as plain, load(folder) as normed:
        pooled = torch.from_numpy(plain.embed(FITTING, normalize=False))
        wanted = torch.nn.functional.layer_norm(pooled, [32], weight, bias)
        np.testing.assert_allclose(normed.embed(FITTING), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"modules.json": [module("Router")]}, {}, "'Router' module, which is not supported"),
        ({"modules.json": [module("Pooling", "../other")]}, {}, "modules.json is damaged"),
        ({"modules.json": [1]}, {}, "modules.json is damaged"),
        ({POOLING: None}, {}, "config.json is missing"),
        ({POOLING: {"pooling_mode": "median"}}, {}, "pooling_mode .* some of cls"),
        ({"config_sentence_transformers.json": {"prompts": [1]}}, {}, "prompts"),
        ({"config.json": {"position_embedding_type": "relative_key"}}, {}, "relative_key"),
        ({}, {"pooling": "none"}, "an encoder, which cannot generate"),
        ({}, {"pooling": "rank"}, "no reranker"),
        ({}, {"tensor_parallel": 2}, "one device"),
    ],
)
def test_bad_models_are_refused(files, options, message, tmp_path):
    with pytest.raises(TreadleError, match=message):
        load(changed("bert", tmp_path / "m", files), "cpu", **options)


@pytest.mark.parametrize(("name", "positions"), [("xlm-roberta", 198), ("modernbert", 200)])
def test_an_encoders_length_can_be_raised_as_far_as_its_positions(name, positions):
    with load(name, length=10_000) as llm:
        assert llm.length == positions
        assert np.isfinite(llm.embed([7] * positions)).all()


@pytest.mark.exhaustive
def test_a_decoder_embeds_on_several_devices():
    with load("qwen3", "cpu", tensor_parallel=2, threads=1) as llm:
        np.testing.assert_allclose(results(llm), expected("qwen3")["plain"], atol=1e-3)


def test_a_gguf_without_berts_pooler_is_refused():
    with pytest.raises(TreadleError, match="lacks its pooler"):
        load("bert-reranker/m.gguf")


PUBLISHED = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
PASSAGES = [
    *FITTING,
    "織布機 😀 \uff26ull width",
    "The capital of France is Paris.",
    TEXTS[5][:900],
]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_embedders_agree_with_transformers(name):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        PASSAGES, padding=True, return_tensors="pt"
    )
    rows = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state.detach()
    judged = torch.nn.functional.normalize((rows * inputs.attention_mask[..., None]).sum(1))
    with LLM(name, device="cpu") as llm:
        assert (llm.embed(PASSAGES) * judged.numpy()).sum(1).min() > 0.99999


@pytest.mark.exhaustive
def test_a_published_reranker_agrees_with_transformers():
    name, queries = "cross-encoder/ms-marco-MiniLM-L6-v2", [QUERY] * len(PASSAGES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    judged = model(**tokenizer(queries, PASSAGES, padding=True, return_tensors="pt")).logits[:, 0]
    with LLM(name, device="cpu") as llm:
        scores = llm.rerank(QUERY, PASSAGES)
    np.testing.assert_allclose(scores, judged.detach(), atol=0.01)
    assert scores.argsort().tolist() == judged.argsort().tolist()
