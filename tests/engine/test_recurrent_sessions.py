"""Recurrent state under the engine: forks, files, interruptions and too few slots."""

import gc
import runpy
import signal
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import rwkvs, tiny
from support.breadth import by_default
from support.families import model_of

from treadle import LLM, Sampling, TreadleError
from treadle.backends.cpu.backend import CpuBackend
from treadle.cli.main import main
from treadle.engine import core

SEEDED = Sampling(temperature=1, seed=3)
PROMPT = tiny.some_tokens(70)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return rwkvs.write_pth(tmp_path_factory.mktemp("rwkv") / "m.pth", rwkvs.checkpoint("7"))


@pytest.fixture(scope="module")
def world_path(tmp_path_factory):
    tensors = rwkvs.checkpoint("7", layers=1, vocabulary=65536)
    return rwkvs.write_pth(tmp_path_factory.mktemp("world") / "m.pth", tensors)


def test_forks_and_saved_sessions_go_on_without_reading_again(path, tmp_path, rows_run):
    with LLM(path, device="cpu", draft=None, prefix_cache=0) as llm:
        expected = llm.generate(PROMPT, SEEDED, max_tokens=9).tokens
        session = llm.session().feed(PROMPT)
        session.save(tmp_path / "s")
        rows_run.clear()
        for each in (session.fork(), llm.session(tmp_path / "s"), session):
            assert each.generate(SEEDED, max_tokens=9).tokens == expected
        assert rows_run == [1] * 3 * 8
    assert load_file(tmp_path / "s")["state"].size == 3 * (2 + 16) * 64


def test_a_state_is_refused_when_damaged_or_from_another_model(path, tmp_path):
    with LLM(path, device="cpu") as llm:
        llm.session().feed(PROMPT).save(saved := tmp_path / "s")
        content = bytearray(saved.read_bytes())
        content[len(content) // 2] ^= 1
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(TreadleError, match="checksum"):
            llm.session(tmp_path / "bad")
    other = rwkvs.write_pth(tmp_path / "o.pth", rwkvs.checkpoint("7", layers=2))
    with LLM(other, device="cpu") as llm, pytest.raises(TreadleError, match="another model"):
        llm.session(saved)


def test_the_fewest_slots_change_no_result(path):
    prompts, results = [tiny.some_tokens(n, seed=n) for n in (5, 40, 1, 17)], []
    for states in (3, None):
        with LLM(path, device="cpu", states=states, chunk_size=16) as llm:
            sessions = [llm.session().feed(prompt) for prompt in prompts]
            replies = llm.generate(prompts, SEEDED, max_tokens=6, n=3)
            replies += [each.feed([1]).generate(SEEDED, max_tokens=4) for each in sessions]
        results.append([reply.tokens for reply in replies])
    assert results[0] == results[1]


def test_an_interrupted_feed_goes_back_without_reading_again(path, rows_run, monkeypatch):
    with LLM(path, device="cpu", chunk_size=16) as llm:
        expected = llm.session().feed([*PROMPT, 5]).logits
        session, step, has_landed = llm.session().feed(PROMPT), CpuBackend.step, threading.Event()

        def interrupted(self, batch):
            logits = step(self, batch)
            if batch[0].start == len(PROMPT) + 32:
                time.sleep(0.1)  # a signal wakes the caller only once it is waiting
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                has_landed.wait(30)  # or so small a model might finish first
            return logits

        monkeypatch.setattr(CpuBackend, "step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            session.feed(PROMPT * 50)
        has_landed.set()
        tiny.memory_in_use(llm)  # waits for the step
        rows_run.clear()
        np.testing.assert_array_equal(session.feed([5]).logits, expected)
        assert sum(rows_run) <= 3


@pytest.mark.parametrize("family", by_default(["lfm2", "qwen2"], "lfm2"))
def test_ctrl_c_at_any_line_of_the_engine_harms_nothing(tmp_path, family):
    model_of(family, sliding_window=8).save_pretrained(tmp_path)

    def work():
        return [each.tokens for each in llm.generate(PROMPT, SEEDED, max_tokens=3, n=2)]

    def trace(frame, event, _):
        if Path(frame.f_code.co_filename).parent.name != "engine":
            return None
        if event == "line" and next(lines) == victim:
            raise KeyboardInterrupt
        return trace

    with LLM(tmp_path, device="cpu", states=4, cache_size=256, prefix_cache=0) as llm:
        expected, logits = work(), llm.session().feed([*PROMPT, 5]).logits
        for victim in count():
            bystander, lines = llm.session().feed(PROMPT), count()
            sys.settrace(trace)
            with suppress(KeyboardInterrupt):
                work()
            sys.settrace(None)
            assert work() == expected
            np.testing.assert_array_equal(bystander.feed([5]).logits, logits)
            if next(lines) <= victim:
                break
        del bystander
        gc.collect()
        assert victim > 50
        assert not any(tiny.memory_in_use(llm))


def test_token_ids_work_when_the_20b_tokenizer_cannot_be_had(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: 1 / 0)
    tensors = rwkvs.checkpoint("4", width=4, layers=1, vocabulary=50277)
    with LLM(rwkvs.write_pth(tmp_path / "m.pth", tensors), device="reference") as llm:
        assert len(llm.generate([1], max_tokens=2).tokens) == 2
        with pytest.raises(TreadleError, match="downloading the 20B tokenizer"):
            llm.generate("Hi")


def test_a_long_sequence_takes_no_more_memory(path):
    with LLM(path, device="cpu", draft=None) as llm:
        llm.session().feed(tiny.some_tokens(5000)).generate(max_tokens=200)
        backend = tiny.backend_of(llm)
        assert not any(cache.size for cache in backend.caches)
        assert np.count_nonzero(backend.states.any(1)) == 3  # to read, to write and to go back to


def test_the_command_streams_choices_in_turn(world_path, capsys, rows_run):
    assert (
        main(
            [
                "generate",
                "-m",
                str(world_path),
                "Hi there",
                *["-n", "3", "--seed", "1", "--max-tokens", "5"],
            ]
        )
        == 0
    )
    out, err = capsys.readouterr()
    assert rows_run == [1, 3, 3, 3, 3, 3]
    with LLM(world_path) as llm:
        results = llm.generate("Hi there", Sampling(seed=1), max_tokens=5, n=3)
    assert out == "\n---\n".join(result.text for result in results) + "\n"
    assert len({result.text for result in results}) == 3
    assert "ms a token" in err


def test_the_example_reads_its_prompt_once(world_path, capsys, monkeypatch, rows_run):
    flags = ["-m", str(world_path), "--prompt", "Hi there", "--max-tokens", "3", "--draft", "none"]
    monkeypatch.setattr(sys, "argv", ["completions.py", *flags])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/completions.py"))
    assert capsys.readouterr().out.count("ms a token") == 3
    assert rows_run == [2] + [1] * 6


def test_a_chat_reply_ends_where_the_next_turn_starts(world_path, monkeypatch):
    with LLM(world_path, device="cpu", draft=None) as llm:
        script = iter(llm.tokenizer.encode(" One.\n\nTwo.\n\nUser: more"))
        monkeypatch.setattr(core, "sample_step", lambda *_: [next(script)])
        reply = llm.chat([{"role": "user", "content": "Count"}], max_tokens=20)
        assert reply.text == " One.\n\nTwo."
