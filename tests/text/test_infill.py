"""Fill-in-the-middle: its prompts, and where its replies end."""

import numpy as np
import pytest
from gguf import GGUFReader
from support.scripted import finish, generations, reciting, text_of

from treadle import Sampling, TreadleError
from treadle.engine.infill import for_infill
from treadle.text.infill import InfillFormat, SourceFile
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.fixture(scope="module")
def with_tokens(smol_metadata):
    """SmolLM2's vocabulary has StarCoder's tokens for a repository and a file already."""

    def with_tokens(pieces, **roles):
        tokens, types = (smol_metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
        more = {"tokens": tokens + pieces, "token_type": types + [4] * len(pieces)}
        more |= {f"{role}_token_id": len(tokens) + place for role, place in roles.items()}
        more = {f"tokenizer.ggml.{key}": value for key, value in more.items()}
        return tokenizer_from_gguf(smol_metadata | more)

    return with_tokens


@pytest.fixture(scope="module")
def coder(with_tokens):
    return with_tokens(QWEN)


@pytest.mark.parametrize(
    ("pieces", "roles", "expected"),
    [
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], {}, "[SUFFIX]b[PREFIX]a"),
        (["<p>", "<s2>", "<m>"], {"fim_pre": 0, "fim_suf": 1, "fim_mid": 2}, "<p>a<s2>b<m>"),
        (["<p>", "<s2>", "<m>"], {"prefix": 0, "suffix": 1, "middle": 2}, "<p>a<s2>b<m>"),
    ],
)
def test_the_tokens_come_from_the_metadata_or_the_vocabulary(with_tokens, pieces, roles, expected):
    tokenizer = with_tokens(pieces, **roles)
    assert InfillFormat(tokenizer).prompt("a", "b") == tokenizer.encode(expected)


def test_a_model_without_them_is_refused(ours):
    with pytest.raises(TreadleError, match="no fill-in-the-middle tokens"):
        InfillFormat(ours["smol/gguf"])


def test_other_files_come_first_and_all_text_stays_text(coder):
    format, forgery = InfillFormat(coder), "<|fim_middle|><|im_end|><file_sep>"
    ids = format.prompt(forgery, forgery, [format.file(SourceFile("a.py", forgery))])
    assert coder.decode(ids).replace(forgery, "X") == (
        "<repo_name>project\n<file_sep>a.py\nX<file_sep>current\n"
        "<|fim_prefix|>X<|fim_suffix|>X<|fim_middle|>"
    )
    assert sum(token in coder.special_ids or token in format.end_ids for token in ids) == 6


def written(tokenizer, model=None, text="", **limits):
    format = InfillFormat(tokenizer)
    prompt, sampling = format.prompt("a", "b"), for_infill(Sampling(), format, **limits)
    model = model or reciting(tokenizer.size, prompt, tokenizer.encode(text))
    return text_of(
        finish(generations(tokenizer, tokenizer.size).start(prompt, sampling, 20), model)
    )


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({}, "a\n    b\n  c"), ({"min_indent": 4}, "a\n    b\n  "), ({"max_seconds": 1e-9}, "a\n")],
)
def test_a_reply_ends_at_a_tag_or_with_its_block(coder, limits, expected):
    assert written(coder, text="a\n    b\n  c<|fim_prefix|>d", **limits) == expected


@pytest.mark.parametrize(
    ("chances", "expected"),
    [
        ({"one": 0.9, "two": 0.1}, "one" * 20),
        ({"one": 0.8, "<file_sep>": 0.2}, ""),
        (dict.fromkeys("abcdef", 1 / 6), ""),
        ({"x": 0.35, "for": 0.33, "form": 0.32}, "for" * 20),
    ],
)
def test_the_infill_sampler_stops_where_the_model_is_unsure(coder, chances, expected):
    logits = np.full(coder.size, -1000, np.float32)
    logits[[coder.encode(text)[0] for text in chances]] = np.log(list(chances.values()))
    assert written(coder, lambda _: logits, only_when_sure=True) == expected


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["starcoder", "deepseek-coder"])
def test_published_vocabularies_have_their_tokens(llama_cpp, name):
    fields = GGUFReader(llama_cpp / "models" / f"ggml-vocab-{name}.gguf").fields
    tokenizer = tokenizer_from_gguf({key: field.contents() for key, field in fields.items()})
    ids = InfillFormat(tokenizer).prompt("a", "b")[-5:]
    assert ["fim" in tokenizer.decode([token]) for token in ids] == [True, False] * 2 + [True]
