import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import tiny
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

from treadle.cli.main import main
from treadle.util.files import CACHE_VARIABLE

SIZE = tiny.SETTINGS["vocab_size"]
BOS, WINDOW = 0, 40
TOKENS = [1 + token for token in tiny.some_tokens(3 * WINDOW + 7, SIZE - 1)]
TEXT = "".join(f"w{token}" + " \n"[token % 2] for token in TOKENS)


def save(model, folder, has_bos=False, words=range(SIZE)):
    """With a tokenizer under which the word `w7` is token 7."""
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({f"w{word}": n for n, word in enumerate(words)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[ \n]"), "removed")
    if has_bos:
        tokenizer.post_processor = processors.TemplateProcessing("w0 $A", None, [("w0", BOS)])
        (folder / "tokenizer_config.json").write_text('{"bos_token": "w0", "add_bos_token": true}')
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture
def evaluate(capsys, tmp_path, monkeypatch):
    """Runs the command in a folder that has a text, and a model called `a`."""
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXT)
    save(tiny.llama(), Path("a"))

    def run(flags, status=0):
        capsys.readouterr()
        usual = f"eval --text text --device reference -l {WINDOW}"
        assert main([*usual.split(), *flags.split()]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in flags else out

    return run


def predictions(model, windows):
    scored = [tiny.judged(model, window)[WINDOW // 2 : -1] for window in windows.tolist()]
    return torch.tensor(np.concatenate(scored)).double().log_softmax(-1).numpy()


def perplexity(logs, windows):
    following = windows[:, WINDOW // 2 + 1 :].ravel()
    return np.exp(-logs[np.arange(len(logs)), following].mean())


@pytest.mark.parametrize("has_bos", [False, True])
def test_the_figures_are_those_of_transformers(evaluate, has_bos):
    first, second = tiny.llama(), tiny.llama(rms_norm_eps=0.02)
    save(first, Path("a"), has_bos)
    save(second, Path("b"), has_bos)
    windows = np.reshape(([BOS] * has_bos + TOKENS)[: 3 * WINDOW], (3, WINDOW))
    if has_bos:
        windows[:, 0] = BOS
    p, q = predictions(first, windows), predictions(second, windows)

    same, other = evaluate("-m a b --reference a --chunk-size 7 --json --plot kl.svg")
    assert (same["kl"], same["top_token_agreement"]) == (pytest.approx(0, abs=1e-6), 1)
    assert (other["model"], other["windows"], other["tokens"]) == ("b", 3, len(q))
    assert other["perplexity"] == pytest.approx(perplexity(q, windows), 1e-4)
    assert other["reference_perplexity"] == pytest.approx(perplexity(p, windows), 1e-4)
    assert other["kl"] == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), 1e-3)
    assert 1 > other["top_token_agreement"] == np.mean(p.argmax(-1) == q.argmax(-1))
    assert "<!-- b -->" in Path("kl.svg").read_text()


def test_quant_changes_the_model_and_not_the_reference(evaluate):
    plain = evaluate("-m a --windows 1 --json")
    quantized = evaluate("-m a --windows 1 --quant q4 --reference a --json")
    assert (plain["windows"], "kl" in plain) == (1, False)
    assert quantized["reference_perplexity"] == pytest.approx(plain["perplexity"], 1e-3)
    assert quantized["kl"] > 1e-3
    assert plain["stored_bytes"] == 4 * tiny.llama().num_parameters()
    assert quantized["stored_bytes"] < plain["stored_bytes"] / 4
    assert f"{quantized['kl']:.6f}" in evaluate("-m a --windows 1 --quant q4 --reference a")


def test_each_m_adds_a_model(evaluate):
    for name in "bc":
        shutil.copytree("a", name)
    assert [each["model"] for each in evaluate("-m a -m b c --windows 1 --json")] == [*"abc"]


def test_a_model_that_does_not_fit_is_refused_before_any_runs(evaluate, monkeypatch):
    save(tiny.llama(intermediate_size=16384), Path("b"))
    monkeypatch.setattr("treadle.util.machine.free_memory", lambda: 120_000_000)
    monkeypatch.delattr("treadle.measure.quality.Runtime")
    assert "GB of memory" in evaluate("-m a b --reference a", status=1)


def test_a_text_from_windows_reads_as_a_clean_one(evaluate):
    Path("other").write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert evaluate("-m a --text other --json") == evaluate("-m a --json")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "no model was given"),
        ("-m a --text nowhere", "cannot read nowhere"),
        ("-m a --text a/model.safetensors", "not UTF-8"),
        ("-m a -l 512", "fewer than one window of 512"),
        ("-m a -l 2", "raise --length"),
        ("-m a --windows 0", "--windows"),
        ("-m a --plot", "needs a --reference"),
        ("-m a --reference a --plot nowhere/kl.png", "no folder"),
        ("-m a --reference reversed", "different tokens"),
    ],
)
def test_refusals(evaluate, flags, message):
    save(tiny.llama(), Path("reversed"), words=range(SIZE)[::-1])
    assert message in evaluate(flags, status=1)


def test_the_reference_needs_room_on_disk(evaluate, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "lower --windows" in evaluate("-m a --reference a", status=1)
    monkeypatch.setenv(CACHE_VARIABLE, "text")
    assert "cannot write to text" in evaluate("-m a --reference a", status=1)
