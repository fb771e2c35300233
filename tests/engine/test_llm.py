"""The Python interface."""

import argparse
import gc
import os
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from support import tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle
from treadle import LLM, Sampling, TreadleError
from treadle.backends.cpu import packing
from treadle.backends.cpu.backend import CpuBackend
from treadle.formats.hub import locate
from treadle.util import machine

SEEDED = Sampling(temperature=1, top_p=0.95, seed=5)
PROMPTS = [tiny.some_tokens(length, seed=length) for length in (1, 5, 64, 65, 250, 300)]


def outcomes(llm, order):
    results = llm.generate([PROMPTS[index] for index in order], SEEDED, max_tokens=20)
    logits = [llm.session().feed(PROMPTS[index]).logits.tobytes() for index in order]
    return [(result.tokens, bits) for result, bits in zip(results, logits, strict=True)]


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with LLM(
        tiny_folder, device="cpu", quant="q8", threads=1, prefix_cache=0, draft=None
    ) as loaded:
        yield loaded


@settings(max_examples=25)
@given(
    order=st.lists(st.integers(0, len(PROMPTS) - 1), min_size=1, max_size=8),
    chunk_size=st.sampled_from([1, 3, 33, 100, 512]),
    threads=st.integers(1, 5),
    cache_size=st.sampled_from([320, 400, None]),
    prefix_cache=st.sampled_from([0, None]),
)
def test_bits_do_not_depend_on_batch_chunks_threads_preemption_or_reuse(
    llm, tiny_folder, order, **options
):
    with LLM(tiny_folder, device="cpu", quant="q8", **options) as other:
        assert outcomes(other, order) == [outcomes(llm, [index])[0] for index in order]


def test_threads_share_one_model(llm):
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda index: outcomes(llm, [index])[0], range(len(PROMPTS))))
    assert together == outcomes(llm, range(len(PROMPTS)))


def test_choices_differ_and_read_the_prompt_once(llm):
    results = llm.generate(PROMPTS[3], SEEDED, max_tokens=20, n=3)
    assert len({tuple(result.tokens) for result in results}) == 3
    assert results[0].tokens == llm.generate(PROMPTS[3], SEEDED, max_tokens=20).tokens
    unseeded = llm.generate([PROMPTS[3]] * 2, Sampling(temperature=1), max_tokens=20)
    assert unseeded[0].tokens != unseeded[1].tokens


def test_streams_interleave_and_an_abandoned_one_frees_its_pages(llm):
    streams = [llm.stream(prompt, SEEDED, max_tokens=20) for prompt in PROMPTS[:2]]
    pairs = [(a.token, b.token) for a, b in zip(*streams, strict=True)]
    assert np.transpose(pairs).tolist() == [tokens for tokens, _ in outcomes(llm, [0, 1])]
    stream = llm.stream(PROMPTS[4])
    next(stream)
    assert any(tiny.memory_in_use(llm))
    stream.close()
    gc.collect()
    assert not any(tiny.memory_in_use(llm))


def test_a_stream_keeps_no_piece_that_it_has_given(llm):
    stream = llm.stream([1], SEEDED, max_tokens=20)
    first = weakref.ref(next(stream))
    next(stream)
    assert first() is None


def test_a_session_continues_as_one_long_prompt_would(llm):
    session = llm.session().feed(PROMPTS[3])
    twin, before = session.fork(), session.logits
    first = session.generate(SEEDED, max_tokens=7)
    assert first.cached_tokens == first.prompt_tokens == 65
    second = [piece.token for piece in session.stream(SEEDED, max_tokens=13)]
    assert first.tokens + second == llm.generate(PROMPTS[3], SEEDED, max_tokens=20).tokens
    np.testing.assert_array_equal(twin.logits, before)
    for each in (session, twin):
        each.feed([1, 2])
        np.testing.assert_array_equal(each.logits, llm.session().feed(each.tokens).logits)


def test_a_failed_step_leaves_the_engine_right(llm, monkeypatch):
    expected, session = outcomes(llm, [1]), llm.session().feed(PROMPTS[1])
    step = CpuBackend.step

    def failing(*arguments):
        step(*arguments)
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(CpuBackend, "step", failing)
        session.feed(PROMPTS[4])
    assert session.tokens == PROMPTS[1]
    assert outcomes(llm, [1]) == expected
    assert session.generate(SEEDED, max_tokens=20).tokens == expected[0][0]


def test_other_requests_add_nothing_to_a_session_whose_stream_waits(llm):
    session = llm.session().feed([1, 2])
    stream = session.stream(SEEDED, max_tokens=50)
    seen = []
    for _ in range(3):
        seen.append(next(stream).token)
        llm.generate([3], max_tokens=9)
    stream.close()
    assert session.tokens == [1, 2, *seen]
    np.testing.assert_array_equal(session.logits, llm.session().feed([1, 2, *seen]).logits)


def test_a_batch_holds_pages_only_for_what_runs_and_choices_share_theirs(tiny_folder, monkeypatch):
    steps, step = [], CpuBackend.step
    monkeypatch.setattr(
        CpuBackend,
        "step",
        lambda self, batch: (
            steps.append([(len(s.tokens), max(s.pages[0])) for s in batch]) or step(self, batch)
        ),
    )
    with LLM(tiny_folder, device="cpu", max_batch=4, prefix_cache=0) as llm:
        llm.generate([[5, 6]] * 50, max_tokens=2)
    assert max(page for batch in steps for _, page in batch) <= 4
    steps.clear()
    with LLM(tiny_folder, device="cpu", cache_size=256) as llm:
        llm.generate([7] * 130, max_tokens=2, n=8)
    assert sum(rows for batch in steps for rows, _ in batch) < 130 + 32


def test_a_saved_session_holds_nothing_of_other_requests(llm, tmp_path):
    saved = []
    for other in PROMPTS[4:]:
        llm.generate(other, max_tokens=1)
        llm.session().feed(PROMPTS[3]).save(tmp_path / "s")
        saved.append(load_file(tmp_path / "s")["pages"])
    np.testing.assert_array_equal(*saved)


def test_a_forked_process_is_told_to_load_again(llm, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(TreadleError, match="forked"):
        llm.generate([1])


def test_a_session_refuses_misuse_and_loses_nothing(llm):
    session = llm.session()
    with pytest.raises(TreadleError, match="empty"):
        session.generate()
    with pytest.raises(TreadleError, match="not a token id"):
        session.feed([1]).feed([2, 999])
    stream = session.stream(max_tokens=3)
    token = next(stream).token
    with pytest.raises(TreadleError, match="still generating"):
        session.feed([3])
    stream.close()
    assert session.feed([3]).tokens == [1, token, 3]


@pytest.mark.parametrize("generated", [0, 3])
def test_a_saved_session_resumes(llm, tiny_folder, tmp_path, generated):
    session, path = llm.session().feed(PROMPTS[4]), tmp_path / "s.safetensors"
    session.generate(SEEDED, max_tokens=generated)
    session.save(path)
    resumed = llm.session(path).generate(SEEDED, max_tokens=9)
    assert resumed.cached_tokens == 250 + max(generated - 1, 0)
    assert resumed.tokens == session.generate(SEEDED, max_tokens=9).tokens
    with LLM(tiny_folder, device="cpu", rope_scale=2) as other:
        recomputed = other.session(path)
        expected = other.session().feed(recomputed.tokens).logits
        np.testing.assert_array_equal(recomputed.logits, expected)


def test_a_damaged_or_foreign_session_is_refused(llm, tiny_folder, tmp_path):
    path = tmp_path / "s.safetensors"
    llm.session().feed(PROMPTS[1]).save(path)
    model = tiny.llama()
    model.model.norm.weight += 1
    model.save_pretrained(tmp_path / "other")
    with LLM(tmp_path / "other") as other, pytest.raises(TreadleError, match="another model"):
        other.session(path)
    with pytest.raises(TreadleError, match="not a session"):
        llm.session(tiny_folder / "model.safetensors")
    content = path.read_bytes()
    for damaged in (content[:-9], content[:-40] + bytes([content[-40] ^ 1]) + content[-39:]):
        path.write_bytes(damaged)
        with pytest.raises(TreadleError, match="cannot load the session"):
            llm.session(path)
    with pytest.raises(TreadleError, match="cannot write"):
        llm.session().save(tmp_path / "absent" / "s.safetensors")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_end_id_stops(folder, file):
    greedy = LLM(folder).generate(PROMPTS[1], max_tokens=9).tokens
    tiny.edit_json(folder / file, eos_token_id=[999, greedy[3]])
    with LLM(folder) as llm:
        result = llm.generate(PROMPTS[1], max_tokens=9)
        assert result.tokens == greedy[: greedy.index(greedy[3]) + 1]
        assert result.finish_reason == "stop"
        assert llm.generate(PROMPTS[1], Sampling(ignore_eos=True), max_tokens=9).tokens == greedy


def test_the_length_limit(tiny_folder):
    with LLM(tiny_folder, length=70, cache_size=70) as llm:
        for wanted, made in [(0, 0), (4, 4), (5, 5), (6, 5), (None, 5)]:
            result = llm.generate(PROMPTS[3], max_tokens=wanted)
            assert (len(result.tokens), result.finish_reason) == (made, "length")
        for length in (70, 71):
            with pytest.raises(TreadleError, match="too long"):
                llm.generate([1] * length)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ([[1], []], "empty"),
        ([203], "203 is not a token id"),
        ([-1], "-1 is not a token id"),
        ([1.0], "not a token id"),
        (None, "text or a list"),
        ("text", "no tokenizer"),
        ("x" * 10**7, "too long"),
    ],
    ids=range(8),
)
def test_bad_prompts_are_refused(llm, prompt, message):
    with pytest.raises(TreadleError, match=message):
        llm.generate(prompt)


@pytest.mark.parametrize(
    "options", [{"lenght": 5}, {"threads": 0}, {"quant": "q5"}, {"device": "tpu"}, {"length": "9"}]
)
def test_bad_options_are_refused_by_name(tiny_folder, options):
    with pytest.raises(TreadleError, match=next(iter(options))):
        LLM(tiny_folder, **options)


def test_numbers_from_numpy_count_as_pythons(tiny_folder):
    def reply(whole, byte, real):
        options = {"length": whole(400), "max_batch": byte(200), "rope_alpha": real(2)}
        sampling = Sampling(temperature=real(2**-20), top_k=byte(5), logprobs=byte(3))
        with LLM(tiny_folder, device="reference", **options) as llm:
            result = llm.generate(PROMPTS[4], sampling, max_tokens=byte(6))
        return result.tokens, result.logprobs

    assert reply(np.int64, np.uint8, np.float16) == reply(int, int, float)


def test_a_model_that_does_not_fit_is_refused(tiny_folder, monkeypatch):
    with pytest.raises(TreadleError, match=r"needs .* GB of memory"):
        LLM(tiny_folder, length=2**30)
    monkeypatch.setattr(machine, "free_memory", lambda: 10**5)
    with pytest.raises(TreadleError, match=r"needs .* GB of memory"):
        LLM(tiny_folder, device="cpu")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("quant", [None, "q8"])
@pytest.mark.parametrize("name", ["mlp.up_proj", "self_attn.k_proj", "self_attn.v_proj"])
def test_a_weight_that_is_not_finite_is_an_error(tmp_path, quant, name):
    model = tiny.llama()
    model.model.layers[0].get_submodule(name).weight[3, 3] = np.nan
    model.save_pretrained(tmp_path)
    with LLM(tmp_path, quant=quant) as llm, pytest.raises(TreadleError, match="not finite"):
        llm.generate(PROMPTS[1], max_tokens=2)


def test_scripts_get_the_flags_in_exllamas_spelling(tiny_folder):
    parser = argparse.ArgumentParser()
    treadle.add_args(parser)
    args = parser.parse_args(["--model_dir", str(tiny_folder), "-l", "99", "--rope_scale", "2"])
    with LLM.from_args(args) as flagged, LLM(tiny_folder, rope_scale=2) as expected:
        flagged.warmup()
        assert flagged.length == 99
        assert outcomes(flagged, [1]) == outcomes(expected, [1])


def test_closing_and_failing_return_threads_and_memory(smol, monkeypatch):
    def cycle():
        with LLM(tiny.SMOL, device="cpu", threads=3) as llm:
            session = llm.session().feed([1, 2, 3])
        with pytest.raises(TreadleError, match="closed"):
            session.generate()
        return psutil.Process().memory_info().rss

    threads, memory = threading.active_count(), cycle()
    assert max(cycle() for _ in range(3)) < memory + 150e6  # the model takes 270 MB
    monkeypatch.setattr(packing, "_whole_runs", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cycle()
    assert threading.active_count() == threads


def test_chat_gives_the_reply_of_transformers(smol):
    messages, folder = (
        [{"role": "user", "content": "What is the capital of France?"}],
        locate(tiny.SMOL),
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    judge = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = judge.generate(**ids, max_new_tokens=8)[0, ids["input_ids"].shape[1] :]
    result = smol.chat(messages, max_tokens=8)
    assert result.tokens == expected.tolist()
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_streamed_text_and_stop_strings(smol):
    whole = smol.generate("Once upon a time,", SEEDED, max_tokens=20).text
    pieces = list(smol.stream("Once upon a time,", SEEDED, max_tokens=20))
    assert "".join(piece.text for piece in pieces) == whole
    stop = whole[21:30]
    sampling = Sampling(temperature=1, top_p=0.95, seed=5, stop=[stop, whole[:5] + "#"])
    result = smol.generate("Once upon a time,", sampling, max_tokens=20)
    assert (result.text, result.finish_reason) == (whole[: whole.index(stop)], "stop")


def test_a_character_cut_by_the_token_limit_comes_whole_with_the_next_call(smol):
    whole, parts = (smol.session().feed("😀" * 8) for _ in range(2))
    expected = whole.generate(max_tokens=6).text
    assert set(expected) == {"😀"}
    assert "".join(parts.generate(max_tokens=1).text for _ in range(6)) == expected


def test_padding_ids_are_never_sampled(smol, tmp_path):
    tiny.llama(vocab_size=2 * smol.tokenizer.size).save_pretrained(tmp_path)
    shutil.copy(locate(tiny.SMOL) / "tokenizer.json", tmp_path)
    with LLM(tmp_path) as llm:
        assert max(llm.generate("Hi", SEEDED, max_tokens=50).tokens) < smol.tokenizer.size
