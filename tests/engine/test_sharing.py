"""Requests that share one model: none holds up the others, and each gives its memory back."""

import asyncio
import gc
import threading
import tracemalloc
import weakref
from contextlib import suppress

import pytest
from support import tiny

from treadle import LLM, Sampling
from treadle.backends.cpu.backend import CpuBackend
from treadle.formats.hub import locate
from treadle.text import grammar

ENDLESS = Sampling(ignore_eos=True, seed=1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.llama(vocab_size=49152, max_position_embeddings=100_000).save_pretrained(folder)
    return folder


def load(path):
    return LLM(path, device="cpu", threads=1, tokenizer=locate(tiny.SMOL), chunk_size=64)


@pytest.fixture(scope="module")
def llm(path):
    with load(path) as llm:
        yield llm


@pytest.mark.parametrize("is_scored", [False, True], ids=["read", "scored"])
@pytest.mark.parametrize("shared_start", [0, 40])
def test_a_newcomer_waits_a_few_steps_behind_long_prompts(
    path, monkeypatch, is_scored, shared_start
):
    permits, step = threading.Semaphore(0), CpuBackend.step
    monkeypatch.setattr(CpuBackend, "step", lambda *given: permits.acquire() and step(*given))
    prompts = [tiny.some_tokens(2000, seed=seed) for seed in range(3)]
    short = [*prompts[2][:shared_start], *[7] * 50]
    with load(path) as llm:
        try:
            long = [llm.submit(each, max_tokens=1, prompt_logprobs=is_scored) for each in prompts]
            newcomer = llm.submit(short, ENDLESS, max_tokens=5)
            permits.release(11)  # one that was under way, some for the prompt, and four tokens
            assert len(asyncio.run(asyncio.wait_for(newcomer, 100)).tokens) == 5
            assert not any(each.done for each in long)
        finally:
            permits.release(10**6)


@pytest.mark.parametrize("count", [1, 64], ids=["one", "a whole batch"])
def test_a_slow_mask_holds_up_only_its_own_request(llm, monkeypatch, count):
    settings, may_go, state_after = (
        Sampling(regex="[0-9]{20}", seed=1),
        threading.Event(),
        grammar._Worker._state_after,
    )
    expected = llm.generate("Count", settings).tokens

    def slowly(worker, reply, tokens):
        if len(tokens) == 3 and worker._kind == "regex":
            may_go.wait(100)
        return state_after(worker, reply, tokens)

    monkeypatch.setattr(grammar._Worker, "_state_after", slowly)
    slow = [llm.submit("Count", settings) for _ in range(count)]
    assert len(llm.generate("Go", ENDLESS, max_tokens=30).tokens) == 30
    assert llm.generate("Say", Sampling(grammar='start: "yes" "!"{9}')).text == "yes" + "!" * 9
    assert not any(each.done for each in slow)
    may_go.set()
    assert all(each.result().tokens == expected for each in slow)


def test_a_batch_under_one_grammar_gives_what_each_prompt_does_alone(llm):
    settings = Sampling(regex="[a-z ]{40,80}", seed=2, banned_strings=["e"])
    prompts = [[n] for n in range(100, 180)]
    together = llm.generate(prompts, settings)
    assert [each.text for each in together[::9]] == [
        llm.generate(p, settings).text for p in prompts[::9]
    ]


def traced(work):
    """The most bytes that it holds, and those that it leaves."""
    tracemalloc.start()
    try:
        work()
        gc.collect()
        left, peak = tracemalloc.get_traced_memory()
        return peak, left
    finally:
        tracemalloc.stop()


def test_long_lists_of_strings_take_little_memory_and_keep_none(llm):
    lists = [[f"{n} {k}" * 100 for n in range(1000)] for k in range(3)]

    def work():
        for strings in lists:
            llm.generate(
                [[1], [2]],
                Sampling(
                    stop=strings,
                    banned_strings=strings,
                    dry_multiplier=1,
                    dry_sequence_breakers=strings,
                ),
                max_tokens=4,
            )

    peak, left = traced(work)
    assert peak < 5e6 and left < 2e5


def test_only_running_prompts_have_memory_for_penalties(path):
    bias = dict.fromkeys(range(5000), 1.0)
    settings = Sampling(repetition_penalty=1.2, presence_penalty=1, logit_bias=bias)
    with LLM(path, device="cpu", threads=1, max_batch=4) as llm:
        llm.generate([1], settings, max_tokens=2)
        peak, _ = traced(lambda: llm.generate([[n] for n in range(200)], settings, max_tokens=2))
    assert peak < 12e6  # each prompt's would be 1.4 MB


@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_a_model_that_had_a_constraint_is_freed(path, closes):
    threads, llm = set(threading.enumerate()), load(path)
    llm.chat([{"role": "user", "content": "Hi"}], Sampling(regex="yes"))
    is_freed = threading.Event()
    weakref.finalize(llm.tokenizer, is_freed.set)
    if closes:
        llm.close()
        assert not set(threading.enumerate()) - threads
    del llm
    assert any(gc.collect() >= 0 and is_freed.wait(0.1) for _ in range(300))


async def cancelled_in_the_body(pieces):
    async def read():
        async for _ in pieces():
            asyncio.current_task().cancel()
            await asyncio.sleep(100)

    await asyncio.wait([asyncio.create_task(read())])


async def timed_out_in_the_body(pieces):
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            async for _ in pieces():
                timeout.reschedule(0)
                await asyncio.sleep(100)


async def cancelled_with_the_iterator_kept(pieces):
    kept = pieces()
    await cancelled_in_the_body(lambda: kept)


async def cancelled_after_a_break(pieces):
    async def read():
        async for _ in pieces():
            break
        asyncio.current_task().cancel()
        await asyncio.sleep(100)

    await asyncio.wait([asyncio.create_task(read())])


@pytest.mark.parametrize("method", ["__aiter__", "bursts"])
@pytest.mark.parametrize(
    ("reader", "stops"),
    [
        (cancelled_in_the_body, True),
        (timed_out_in_the_body, True),
        (cancelled_with_the_iterator_kept, True),
        (cancelled_after_a_break, False),
    ],
)
def test_a_task_that_is_cancelled_in_its_loop_cancels_the_request(llm, reader, stops, method):
    with llm.submit([1], ENDLESS) as request:
        asyncio.run(reader(getattr(request, method)))
        llm.generate([2], max_tokens=3)  # so the engine has seen any cancellation
        assert request.done == stops
