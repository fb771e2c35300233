"""Prefix reuse, speculation and background requests, on each kind of model."""

import asyncio
import subprocess
import sys
import threading
from importlib.util import find_spec
from queue import SimpleQueue

import pytest
import torch
from support import rwkvs, tiny
from support.breadth import by_default
from support.families import model_of

from treadle import LLM, Sampling, TreadleError
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.thread_pool import ThreadPool
from treadle.engine.reader import MAX_UNREAD
from treadle.formats.hub import locate

GREEDY, SEEDED = Sampling(temperature=0), Sampling(temperature=0.5, top_k=5, seed=4)
PLAIN = {"device": "cpu", "draft": None, "prefix_cache": 0}
TEXT = tiny.some_tokens(400, 200)
FAST = ["cpu", *["cuda"] * bool(find_spec("triton"))]


@pytest.fixture(
    scope="module",
    params=by_default(["qwen3", "qwen2", "qwen3_5_text", "rwkv"], "qwen3", "qwen3_5_text"),
)
def path(request, tmp_path_factory):
    """With full attention, with a window, a hybrid, and only a state."""
    folder = tmp_path_factory.mktemp("model")
    if request.param == "rwkv":
        return rwkvs.write_pth(folder / "m.pth", rwkvs.checkpoint("7"))
    model_of(request.param).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def alone(path):
    with LLM(path, **PLAIN) as llm:
        yield lambda *request, count=12: llm.generate(*request, max_tokens=count).tokens


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "sampled"])
def test_a_next_turn_a_regeneration_and_an_edit_cost_their_new_tokens(path, alone, sampling):
    with LLM(path, device="cpu", draft=None) as llm:

        def new_tokens(prompt):
            result = llm.generate(prompt, sampling, max_tokens=12)
            assert result.tokens == alone(prompt, sampling)
            return result.prompt_tokens - result.cached_tokens

        assert new_tokens(TEXT[:200]) == 200
        assert new_tokens(TEXT[:200]) == 1
        history = TEXT[:200] + alone(TEXT[:200], sampling)
        assert new_tokens(history + TEXT[200:260]) == 61
        assert new_tokens(history + TEXT[300:350]) <= 51
        assert new_tokens(TEXT[1:200]) == 199  # in the place of another's state


def test_a_prefix_that_was_missed_once_is_kept(path):
    with LLM(path, device="cpu") as llm:
        results = [llm.generate([*TEXT[:150], *[n] * 150], max_tokens=1) for n in range(3)]
        assert results[2].cached_tokens == 150


def test_a_batch_reads_a_common_prefix_once(path, alone, rows_run):
    prompts = [[*TEXT[:300], n, n] for n in range(4)]
    expected = [alone(prompt, SEEDED, count=1) for prompt in prompts]
    with LLM(path, **PLAIN, chunk_size=128) as llm:
        rows_run.clear()
        assert [each.tokens for each in llm.generate(prompts, SEEDED, max_tokens=1)] == expected
        assert sum(rows_run) == 300 + 4 * 2
        assert not any(tiny.memory_in_use(llm))


def test_a_hybrid_goes_back_to_the_start_of_an_edited_turn(smol, tmp_path):
    model_of("lfm2", vocab_size=smol.tokenizer.size).save_pretrained(tmp_path)
    turns = [{"role": role, "content": f"{role} " * 60} for role in ("user", "assistant", "user")]
    with LLM(tmp_path, device="cpu", tokenizer=locate(tiny.SMOL)) as llm:
        llm.chat(turns, max_tokens=1)
        result = llm.chat([*turns[:2], {"role": "user", "content": "No."}], max_tokens=1)
    assert result.prompt_tokens - result.cached_tokens < 16


def test_what_is_remembered_stays_within_its_budget(tiny_folder):
    with LLM(tiny_folder, device="cpu", prefix_cache=2e-4) as llm:
        llm.generate([[n] * 100 for n in range(20)], max_tokens=1)
        page_bytes = tiny.backend_of(llm).caches[0][0].nbytes
        assert 0 < tiny.memory_in_use(llm)[0] * page_bytes <= 2e5
        assert llm.generate([19] * 100, max_tokens=1).cached_tokens == 99


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("draft", by_default(["ngram", "itself", "another"], "ngram", "itself"))
def test_speculation_changes_nothing(path, tiny_folder, alone, eager, sampling, draft):
    prompts = [TEXT[:50], TEXT[:120], [5]]
    draft = {"itself": path, "another": tiny_folder}.get(draft, draft)
    with LLM(path, device="cpu", draft=draft, length=256, cache_size=320) as llm:
        results = llm.generate(prompts, sampling, max_tokens=100)
        session = llm.session().feed(prompts[0])
        streamed = [piece.token for piece in session.stream(sampling, max_tokens=60)]
        streamed += session.generate(sampling, max_tokens=40).tokens
    assert [each.tokens for each in results] == [alone(p, sampling, count=100) for p in prompts]
    assert streamed == results[0].tokens
    if draft == path:
        assert min(each.accepted_drafts for each in results) > 30


@pytest.mark.parametrize("device", FAST)
def test_drafts_and_reused_prefixes_on_each_fast_back_end(tmp_path, eager, device, monkeypatch):
    # A random model is too unsure of its drafts for a GPU to give up the step ahead.
    monkeypatch.setattr("treadle.engine.speculative.speculation._WORTH_A_STEP_AHEAD", 0)
    model_of("lfm2").save_pretrained(tmp_path)
    with LLM(tmp_path, device="reference", draft=None) as llm:
        expected = llm.generate(TEXT[:40], max_tokens=12).tokens
    with LLM(tmp_path, device=device, draft=tmp_path, length=64) as llm:
        first, second = (llm.generate(TEXT[:40], max_tokens=12) for _ in range(2))
    assert first.tokens == second.tokens == expected
    assert first.accepted_drafts > 3
    assert second.cached_tokens == 39


def test_quoted_text_is_drafted_by_default(smol, eager):
    text = "The weaver pressed the treadle, and the heddles rose to let the shuttle through. " * 3
    result = smol.generate(text.strip(), GREEDY, max_tokens=40)
    assert text.startswith(result.text.strip())
    assert result.accepted_drafts > 30


def test_a_draft_model_of_another_vocabulary_is_refused():
    with pytest.raises(TreadleError, match="another vocabulary"):
        LLM(tiny.SMOL, device="cpu", draft="openai-community/gpt2")


@pytest.fixture
def llm(tiny_folder):
    with LLM(tiny_folder, **PLAIN) as loaded:
        yield loaded


@pytest.fixture
def gate(monkeypatch):
    """Each step takes one of its permits."""
    permits, step = threading.Semaphore(0), CpuBackend.step
    monkeypatch.setattr(CpuBackend, "step", lambda *given: permits.acquire() and step(*given))
    yield permits
    permits.release(10**4)


def test_requests_run_unwatched_and_can_be_cancelled_among_others(llm, gate):
    with llm.submit([1, 2], SEEDED) as endless:
        short = llm.submit([1, 2], SEEDED, max_tokens=9)
        gate.release(20)
        tokens = [piece.token for piece in short]
        assert tokens == short.result().tokens
        assert not endless.done
    gate.release(1)
    assert endless.result().finish_reason == "cancelled"
    assert endless.result().tokens[:9] == tokens
    assert len(endless.result().tokens) <= 21
    assert not any(tiny.memory_in_use(llm))


def test_asyncio_streams_awaits_and_cancels(llm, gate):
    async def streamed(prompt):
        return [piece.token async for piece in llm.submit(prompt, SEEDED, max_tokens=9)]

    async def main():
        endless = llm.submit([3], SEEDED)
        with pytest.raises(TimeoutError):  # so the loop is not blocked by the waiting step
            await asyncio.wait_for(endless, 0.01)
        gate.release(100)
        first, second = await asyncio.gather(streamed([1]), llm.submit([1], SEEDED, max_tokens=9))
        return first, second.tokens, (await endless).finish_reason

    first, second, reason = asyncio.run(main())
    assert (len(first), first, reason) == (9, second, "cancelled")


def test_closing_ends_requests_with_an_error(llm):
    request, stream = llm.submit([1]), llm.stream([2])
    next(stream)
    llm.close()
    for waiting in (request.result, lambda: list(stream), lambda: llm.submit([1])):
        with pytest.raises(TreadleError, match="closed"):
            waiting()


def test_a_stream_waits_for_its_reader(llm, rows_run):
    stream = llm.stream([1], SEEDED, max_tokens=300)
    tokens = [next(stream).token]
    expected = llm.generate([1], SEEDED, max_tokens=300).tokens
    assert sum(rows_run) <= 300 + MAX_UNREAD + 1
    assert tokens + [piece.token for piece in stream] == expected


@pytest.mark.parametrize("max_tokens", [0, 5])
def test_a_prompts_log_probabilities_are_those_of_transformers(tiny_folder, max_tokens):
    expected = torch.tensor(tiny.judged(tiny.llama(), TEXT[:150])).log_softmax(1)[:-1]
    with LLM(tiny_folder, device="cpu", max_batch=16, chunk_size=40) as llm:
        reply = llm.generate(TEXT[:150], max_tokens=max_tokens + 1).tokens[:-1]
        asked = {"max_tokens": max_tokens, "prompt_logprobs": True}
        requests = [llm.submit(TEXT[:150], Sampling(logprobs=1), **asked) for _ in range(2)]
        for result in (request.result() for request in requests):
            chosen = torch.tensor([each.chosen for each in result.prompt_logprobs])
            assert torch.allclose(chosen, expected[range(149), TEXT[1:150]], atol=0.01)
            assert [len(each.top) for each in result.prompt_logprobs] == [1] * 149
            assert result.tokens == reply
        status = llm.status()
    assert (status.running, status.waiting, status.is_healthy) == (0, 0, True)
    assert status.pages_in_use == status.pages_remembered > 0


def test_a_step_that_nobody_wants_is_cut_short(llm, monkeypatch):
    calls, run, requests = [], ThreadPool.run, SimpleQueue()

    def cancelling(*arguments):
        calls.append(requests.get().cancel())
        run(*arguments)

    monkeypatch.setattr(ThreadPool, "run", cancelling)
    request = llm.submit(TEXT)
    for _ in range(100):
        requests.put(request)
    assert (request.result().finish_reason, len(calls)) == ("cancelled", 1)
    assert not any(tiny.memory_in_use(llm))


def test_a_stream_that_fell_behind_keeps_its_place(tiny_folder):
    with LLM(tiny_folder, **PLAIN, max_batch=2) as llm:
        stream = llm.stream([1], SEEDED, max_tokens=200)
        next(stream)
        llm.generate([2], max_tokens=100)
        later = [llm.submit([n]) for n in range(20)]
        assert len(list(stream)) == 199
        assert not later[-1].done


def test_bans_on_a_hybrid_replay_little_and_flush_nothing(smol, tmp_path, rows_run):
    model_of("lfm2", vocab_size=smol.tokenizer.size).save_pretrained(tmp_path)
    bans = Sampling(seed=1, banned_strings=[f"{end} {start}" for end in "esd" for start in "acps"])
    with LLM(tmp_path, device="cpu", draft=None, states=12, tokenizer=locate(tiny.SMOL)) as llm:
        llm.generate(TEXT[::-1], max_tokens=1)
        rows_run.clear()
        llm.generate(TEXT, bans, max_tokens=190)
        assert 400 + 200 < sum(rows_run) < 400 + 3 * 190
        assert llm.generate(TEXT[::-1], max_tokens=1).cached_tokens == 399
        session = llm.session().feed("weave " * 200 + "th")
        rows_run.clear()
        session.generate(Sampling(token_healing=True), max_tokens=1)
        assert sum(rows_run) < 40


def test_a_request_ends_when_the_program_does(tiny_folder):
    script = (
        "import atexit, sys; atexit.register(lambda: print(request.done)); import treadle;"
        "request = treadle.LLM(sys.argv[1], device='cpu', length=10**5).submit([1])"
    )
    command = [sys.executable, "-c", script, tiny_folder]
    assert subprocess.check_output(command, timeout=100).strip() == b"True"


def test_a_request_waits_for_an_open_loop_but_not_for_a_result(llm):
    expected = llm.generate([1], SEEDED, max_tokens=1500).tokens
    request = llm.submit([1], SEEDED, max_tokens=1500)
    pieces = iter(request)
    tokens = [next(pieces).token]
    llm.generate([2], SEEDED, max_tokens=1500)
    assert not request.done
    assert request.result().tokens == tokens + [piece.token for piece in pieces] == expected


def test_a_request_goes_on_once_its_loop_is_left(llm):
    request = llm.submit([1], SEEDED, max_tokens=300)
    for _ in request:
        llm.generate([2], SEEDED, max_tokens=100)
        break
    llm.generate([2], SEEDED, max_tokens=300)
    assert request.done


def test_bursts_at_long_intervals_do_not_hold_a_request_back(llm):
    async def read():
        bursts = llm.submit([1], SEEDED, max_tokens=300).bursts(lambda: 1000)
        return [len(burst) async for burst in bursts]

    assert sum(asyncio.run(asyncio.wait_for(read(), 100))) == 300
