"""Writes `embedder_specimens`: tiny random embedding models and rerankers.

Each is a folder that sentence-transformers saved, with that library's results and llama.cpp's
GGUF. Run it with the names of the specimens to write, or none for all that are missing, and with
sentence-transformers, llama.cpp's source and its `gguf-py` on PYTHONPATH.
"""

import json
import runpy
import sys
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import sentencepiece
import torch
import transformers as hf
from conversion.base import TextModel
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.embedders import EMBEDDERS, LENGTH, QUERY, RERANKERS, SPECIMENS, TEXTS
from tokenizers import processors

from treadle.text.pooled_inputs import QWEN_INSTRUCTION, QWEN_TEMPLATE

_CORPUS = [QUERY, *TEXTS[:2], TEXTS[4], "Naive weavers in Koln: 12 shuttles... fine! ïöABC"]
_CORPUS += ["yes", "no", QWEN_TEMPLATE.replace("<", " ")] * 9
_PROMPTS = {"query": "query: ", "document": "a text: "}
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 200, "num_labels": 1}
_DECODER = {"num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": True}
_FAMILIES = {  # each with its class, its settings and its pooling
    "bert": ("Bert", {}, "mean"),
    "xlm-roberta": ("XLMRoberta", {"type_vocab_size": 1, "layer_norm_eps": 1e-5}, "cls"),
    "modernbert": (
        "ModernBert",
        {"local_attention": 12, "global_attn_every_n_layers": 2, "num_hidden_layers": 3}
        | {"classifier_pooling": "mean", "pad_token_id": 0, "cls_token_id": 1, "sep_token_id": 2},
        "cls",
    ),
    "qwen3": ("Qwen3", _DECODER, "lasttoken"),
    "embeddinggemma": (
        "Gemma3Text",
        _DECODER
        | {"use_bidirectional_attention": True, "sliding_window": 12, "num_hidden_layers": 6}
        | {"query_pre_attn_scalar": 8},
        "mean",
    ),
}
# The same question as treadle asks unprompted, in the form that sentence-transformers reads.
_JINJA = (
    QWEN_TEMPLATE.replace("{query}", "{{ said.query }}")
    .replace("{document}", "{{ said.document }}")
    .replace(QWEN_INSTRUCTION, f"{{{{ said.system or {QWEN_INSTRUCTION!r} }}}}")
    .replace("</think>\n\n", "</think>{{ '\\n\\n' }}")
)
for _role in "system", "query", "document":
    _content = f'messages | selectattr("role", "eq", "{_role}") | map(attribute="content") | first'
    _JINJA = _JINJA.replace(f"said.{_role}", f"({_content})")


def _sentencepiece(path, **settings):
    rules = path.with_suffix(".tsv")  # the usual ones take 240 kB
    rules.write_text("FB01\t66 69\n9\t20\nA\t20\n")
    if settings["model_type"] == "unigram":
        settings["normalization_rule_tsv"] = str(rules)
    model = BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=model,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        **settings,
    )
    rules.unlink()
    path.write_bytes(model.getvalue())


def _tokenizer(name, folder):
    """A small vocabulary of the family's kind, with its special tokens."""
    if name.startswith("bert"):
        return hf.BertTokenizer().train_new_from_iterator(_CORPUS, 200)
    if name.startswith("xlm"):
        _sentencepiece(folder / "sentencepiece.bpe.model", model_type="unigram", vocab_size=150)
        return hf.XLMRobertaTokenizer.from_pretrained(folder)
    if name == "embeddinggemma":
        settings = {"add_dummy_prefix": False, "remove_extra_whitespaces": False}
        settings |= {"normalization_rule_name": "identity", "byte_fallback": True}
        settings |= {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
        settings |= {f"{role}_piece": f"<{role}>" for role in ("pad", "eos", "bos")}
        _sentencepiece(folder / "tokenizer.model", model_type="bpe", vocab_size=400, **settings)
        return hf.GemmaTokenizer.from_pretrained(folder, add_bos_token=True, add_eos_token=True)
    if name.startswith("qwen3"):
        marks = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
        tokenizer = hf.Qwen2Tokenizer().train_new_from_iterator(
            _CORPUS, 430, new_special_tokens=marks
        )
        tokenizer.padding_side = "left"
        if name in RERANKERS:
            tokenizer.chat_template = _JINJA
            return tokenizer
        single, pair, ends = "$A <|endoftext|>", None, ["<|endoftext|>"]
    else:
        names = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "cls", "sep")}
        trained = hf.GPT2Tokenizer().train_new_from_iterator(_CORPUS, 320).backend_tokenizer
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=trained, **names)
        single, pair, ends = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", ["[CLS]", "[SEP]"]
    special = [(end, tokenizer.convert_tokens_to_ids(end)) for end in ends]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single, pair, special
    )
    return tokenizer


def _randomized(model):
    """Weights that bfloat16 holds exactly, and large enough for each layer to count."""
    for weights in model.parameters():
        size = 0.25 if weights.ndim > 1 else 0.1
        weights.data = (torch.randn_like(weights) * size + (weights.data == 1)).bfloat16().float()
    return model


def _plain_model(name, folder):
    """Save the model as transformers has it, and give its pooling."""
    kind, settings, pooling = _FAMILIES[name.removesuffix("-reranker")]
    tokenizer = _tokenizer(name, folder)
    tokenizer.model_max_length = LENGTH
    config = getattr(hf, f"{kind}Config")(**_SIZES | settings, vocab_size=len(tokenizer))
    head = "ForSequenceClassification" if name in RERANKERS else "Model"
    model = getattr(hf, kind + ("ForCausalLM" if kind == "Qwen3" else head))(config)
    _randomized(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return pooling


def _embedder(name, source, pooling):
    later = [modules.Pooling(32, pooling)]
    if name == "embeddinggemma":
        sizes = (32, 48), (48, 32)
        later += [_randomized(modules.Dense(*each, False, torch.nn.Identity())) for each in sizes]
    parts = [modules.Transformer(str(source)), *later, modules.Normalize()]
    model = SentenceTransformer(modules=parts, prompts=_PROMPTS, device="cpu")
    return model, {"plain": model.encode(TEXTS), "query": model.encode(TEXTS, prompt_name="query")}


def _reranker(source):
    model, pairs = CrossEncoder(str(source), device="cpu"), [(QUERY, text) for text in TEXTS]
    return model, {
        "plain": model.predict(pairs),
        "prompt": model.predict(pairs, prompt="Be fair. "),
    }


def freeze(name):
    torch.manual_seed(0)
    folder = SPECIMENS / name
    with TemporaryDirectory() as temporary:
        pooling = _plain_model(name, source := Path(temporary))
        model, results = (
            _reranker(source) if name in RERANKERS else _embedder(name, source, pooling)
        )
        model.bfloat16().save(str(folder), create_model_card=False)
        for path in source.glob("*.model"):  # for the converter
            (folder / path.name).write_bytes(path.read_bytes())
    rounded = {way: values.astype(float).round(7).tolist() for way, values in results.items()}
    (folder / "expected.json").write_text(json.dumps(rounded))
    flags = ["--outtype", "bf16", "--outfile", folder / "m.gguf"]
    flags += ["--sentence-transformers-dense-modules"]
    # The converter knows a pre-tokenizer by a published vocabulary's tokens.
    rule = "qwen2" if name.startswith("qwen3") else "modern-bert"
    with (
        patch.object(sys, "argv", ["", *map(str, [folder, *flags])]),
        patch.object(TextModel, "get_vocab_base_pre", lambda *_: rule),
    ):
        runpy.run_module("convert_hf_to_gguf", run_name="__main__")
    for path in [*folder.glob("*.model"), *folder.glob("generation_config.json")]:
        path.unlink()


if __name__ == "__main__":
    for name in sys.argv[1:] or [n for n in EMBEDDERS + RERANKERS if not (SPECIMENS / n).exists()]:
        freeze(name)
