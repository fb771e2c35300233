"""Images through the engine: batches, prefix reuse, preemption, sessions and speculation."""

import gc
import random
import threading
import weakref

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support import heads, tiny
from support.breadth import by_default
from support.photos import file_of, said
from support.vision import (
    IMAGE_TOKEN,
    VISION_FAMILIES,
    judged_with_images,
    photo,
    tiny_vision_folder,
    vision_model,
    vision_tokenizer,
)

from treadle import LLM, Sampling, TreadleError
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.image_encoder import ImageEncoder
from treadle.engine import core
from treadle.engine.images import cache
from treadle.text.placeholders import Placeholder, image_runs

A, B = photo(50, 30), photo(50, 30, seed=1)
GREEDY = Sampling(temperature=0, ignore_eos=True, logprobs=0)
# Tiles; bidirectional runs and a sliding window; M-RoPE and a recurrent state.
KINDS = ["idefics3", "gemma3", "qwen3_5"]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    root = tmp_path_factory.mktemp("seeing")

    def load(name="idefics3", **options):
        if not (folder := root / name).exists():
            tiny_vision_folder(name, folder)
        return LLM(folder, **{"device": "cpu", "threads": 1, "draft": "none"} | options)

    return load


@pytest.fixture
def encoded(monkeypatch):
    """The tiles of each image that a tower has begun on."""
    calls, encode = [], ImageEncoder.encode
    monkeypatch.setattr(ImageEncoder, "encode", lambda s, t: calls.append(t) or encode(s, t))
    return calls


def outcome(result):
    return [
        (token, each.chosen) for token, each in zip(result.tokens, result.logprobs, strict=True)
    ]


def ask(llm, *parts):
    return llm.chat([said(*parts)], GREEDY, max_tokens=4)


@pytest.mark.parametrize("name", by_default(list(VISION_FAMILIES), *KINDS))
def test_a_chat_has_transformers_tokens_and_logits(load, name):
    images = [A, photo(20, 44)]
    messages = [
        said("See", images[0], "and", images[1]),
        said("Yes", role="assistant"),
        said("So?"),
    ]
    text = vision_tokenizer(name).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    ids, logits = judged_with_images(name, text + "ab", images)
    with load(name, device="reference", chunk_size=23) as llm:
        session = llm.session().feed(llm.tokenizer.encode_chat(messages))
        rows = [session.logits, session.feed("a").logits, session.feed("b").logits]
    assert [IMAGE_TOKEN if isinstance(t, Placeholder) else t for t in session.tokens] == ids
    assert tiny.error(np.array(rows), logits[-3:]) < 1e-3


@pytest.mark.parametrize("name", by_default(KINDS, "gemma3"))
@pytest.mark.parametrize("row_bytes", [0, 1 << 20])
def test_any_batch_gives_the_same_bits(load, name, row_bytes, monkeypatch):
    """The KV cache is too small for all of them, and rows and tiles may find no room either."""
    rng, images = random.Random(0), [A, B, photo(20, 44)]
    choices = [*images, "a" * 5, "b" * 20]
    chats = [[said(*rng.choices(choices, k=rng.randint(1, 3)))] for _ in range(10)]
    with load(name, prefix_cache=0) as llm:
        expected = [outcome(llm.chat(chat, GREEDY, max_tokens=40)) for chat in chats]
    monkeypatch.setattr(cache, "MAX_ROW_BYTES", row_bytes)
    monkeypatch.setattr(cache, "MAX_TILE_BYTES", row_bytes)
    with load(name, chunk_size=16, cache_size=512, max_batch=8) as llm:
        assert list(map(outcome, llm.chat(chats, GREEDY, max_tokens=40))) == expected
        kept = llm._engine.call(lambda core: len(core.scheduler.images.rows))
    assert kept == (3 if row_bytes else 0)


def test_an_image_is_encoded_once_and_never_taken_for_another(load, encoded):
    with load() as llm:
        first, second = ask(llm, A, "What?"), ask(llm, A, "Why?")
        moved = ask(llm, "Well", A)
        assert len(encoded) == 1 and second.cached_tokens > first.prompt_tokens - 20
        nearly = A.copy()
        nearly.putpixel((0, 0), (255, 0, 255))
        other = ask(llm, nearly, "What?")
        assert len(encoded) == 2 and outcome(other) != outcome(first)
        start = image_runs(llm.tokenizer.encode_chat([said(A)]))[0].start
        assert moved.cached_tokens <= other.cached_tokens == start


@pytest.mark.parametrize("name", by_default(KINDS[1:], "gemma3"))
def test_a_model_that_needs_snapshots_takes_one_after_an_image(load, name):
    with load(name) as llm:
        end = image_runs(llm.tokenizer.encode_chat([said("a" * 30, A)]))[0].end
        first, second = (ask(llm, "a" * 30, A, each * 150) for each in "bc")
    assert (first.cached_tokens, second.cached_tokens) == (0, end)


def test_a_bidirectional_image_that_fills_a_step_does_not_wait_for_other_streams(load):
    with load("gemma3", chunk_size=16, length=4000) as llm:
        with llm.submit([1, 2], GREEDY) as other:
            assert ask(llm, A).tokens and not other.done
        assert other.result().finish_reason == "cancelled"


def test_nothing_holds_an_image_once_its_request_is_gone(load):
    with load() as llm:
        prompt = llm.tokenizer.encode_chat([said(A)])
        image = weakref.ref(image_runs(prompt)[0].token.image)
        llm.generate(prompt, max_tokens=1)
        del prompt
        assert ask(llm, A).cached_tokens > 20
        gc.collect()
        assert image() is None


def test_placeholders_are_no_tokens_of_the_vocabulary(load):
    with load() as llm, load("qwen3_5", device="reference") as other:
        prompt = llm.tokenizer.encode_chat([said(A, "a")])
        run, *_, last = image_runs(prompt)
        penalties = Sampling(repetition_penalty=2, dry_multiplier=1, token_healing=True)
        assert llm.generate(prompt, penalties, max_tokens=3).tokens
        assert "<fake_token_around_image><row_1_col_1><fake" in llm.tokenizer.decode(prompt)
        assert not image_runs(llm.tokenizer.encode_chat([said("<image>")]))
        for tokens, cause in [
            (list(map(int, prompt)), "not a token id"),
            (prompt[: run.end + 1], "part of an image"),
            (prompt[run.end :], "part of an image"),
            (prompt[run.start + 1 :], "part of an image"),
            (prompt[: last.end], "part of an image"),
            (other.tokenizer.encode_chat([said(A)]), "another model's image"),
        ]:
            with pytest.raises(TreadleError, match=cause):
                llm.generate(tokens)
        with pytest.raises(TreadleError, match="no probability"):
            llm.submit(prompt, prompt_logprobs=True)


def test_a_bad_image_is_refused_before_anything_runs(load, rows_run):
    with load() as llm, pytest.raises(TreadleError, match="image 1 is damaged"):
        llm.chat([[said("Hi")], [said(file_of(A)[:500])]])
    with load() as llm, pytest.raises(TreadleError, match="no option images; put"):
        llm.chat([said("What is this?")], images=[A])
    with load(length=20) as llm, pytest.raises(TreadleError, match="too long"):
        ask(llm, A)
    with load(image_tokens=0) as llm, pytest.raises(TreadleError, match="switched off"):
        ask(llm, A)
    assert not rows_run


@pytest.fixture
def slow_tower(monkeypatch):
    """Each image takes 50 more turns of the engine's loop. The log has those, and the steps."""
    log, encode, step = [], ImageEncoder.encode, CpuBackend.step

    def slow(self, tiles):
        for _ in range(50):
            log.append("tower")
            yield
        return (yield from encode(self, tiles))

    monkeypatch.setattr(ImageEncoder, "encode", slow)
    monkeypatch.setattr(CpuBackend, "step", lambda *given: log.append("step") or step(*given))
    monkeypatch.setattr(core, "perf_counter", lambda: 0)  # so a step seems to take no time
    return log


def test_other_streams_go_on_while_an_image_is_encoded(load, slow_tower):
    with load() as llm:
        prompt = llm.tokenizer.encode_chat([said(A)])
        runtime = llm._runtime
        prompts = [1, 2], runtime.tokens(prompt)
        llm._engine.run([runtime.job(runtime.sequence(), each, GREEDY, 60) for each in prompts])
    assert slow_tower[:100] == ["step", "tower"] * 50


def test_a_cancelled_or_failed_encoding_leaves_the_engine_sound(load, monkeypatch):
    has_begun = threading.Event()

    def endless(self, tiles):
        has_begun.set()
        while True:
            yield

    def failing(self, tiles):
        yield
        raise MemoryError

    with load(prefix_cache=0) as llm:
        expected, prompt = outcome(ask(llm, A)), llm.tokenizer.encode_chat([said(A)])
        with monkeypatch.context() as patch:
            patch.setattr(ImageEncoder, "encode", failing)
            with pytest.raises(MemoryError):
                ask(llm, A)
            patch.setattr(ImageEncoder, "encode", endless)
            with llm.submit(prompt) as request:
                assert has_begun.wait(60)
            assert request.result().finish_reason == "cancelled"
        assert outcome(ask(llm, A)) == expected


@pytest.mark.parametrize("name", by_default(KINDS, "idefics3"))
def test_sessions_fork_and_save_with_their_images(load, name, encoded, tmp_path):
    def go_on(session):
        return outcome(session.feed("Why?").generate(GREEDY, max_tokens=4))

    with load(name) as llm:
        session = llm.session().feed(llm.tokenizer.encode_chat([said(A, B, A)]))
        session.generate(GREEDY, max_tokens=2)
        session.save(path := tmp_path / "session")
        tokens, fork = session.tokens, session.fork()
        assert go_on(fork) == (expected := go_on(session))
    with load(name) as llm:
        session = llm.session(path)
        assert session.tokens == tokens and go_on(session) == expected
        assert len(encoded) == 2
        llm._engine.abandon(session._sequence)  # as when it is preempted
        session.feed("?")
        assert len(encoded) == 4
    with load(name, cache_bits=8, device="reference") as llm:  # whose pages differ
        assert llm.session(path).logits.argmax() == llm.session().feed(tokens).logits.argmax()
    with load(name, image_tokens=0) as llm, pytest.raises(TreadleError, match="switched off"):
        llm.session(path)


def test_a_session_is_refused_if_its_images_would_have_other_tokens(load, tmp_path):
    with load("qwen3_5", device="reference") as llm:
        llm.session().feed(llm.tokenizer.encode_chat([said(A)])).save(tmp_path / "session")
    fewer = load("qwen3_5", device="reference", image_tokens=8)
    with fewer, pytest.raises(TreadleError, match="same --image-tokens"):
        fewer.session(tmp_path / "session")


def test_no_placeholder_is_drafted(load, eager, monkeypatch):
    """The reply repeats the tokens that come before an image's."""
    seen, step = [], CpuBackend.step
    monkeypatch.setattr(CpuBackend, "step", lambda s, b: seen.extend(b[0].tokens) or step(s, b))
    with load(draft="ngram") as llm:
        prompt = llm.tokenizer.encode_chat([said(A)])
        start = image_runs(prompt)[0].start
        forced = Sampling(allowed_token_ids=prompt[start - 1 : start])
        assert llm.generate(prompt + prompt[: start - 3], forced, max_tokens=20).accepted_drafts
    assert max(seen) < llm.tokenizer.size


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", KINDS)
def test_draft_models_and_several_devices_give_the_same_bits(load, name, eager, tmp_path):
    outcomes = []
    for options in {}, {"draft": tiny_vision_folder(name, tmp_path)}, {"tensor_parallel": 2}:
        with load(name, **options) as llm:
            outcomes.append(outcome(llm.chat([said(A, "a", B)], GREEDY, max_tokens=20)))
    assert outcomes == outcomes[:1] * 3


@pytest.mark.parametrize("device", ["cuda"])
def test_a_gpu_takes_an_image_and_goes_on_after_it(load, device):
    replies = []
    for each in "reference", device:
        with load("qwen2_5_vl", device=each, length=128, cache_size=256) as llm:
            replies.append(outcome(llm.chat([said(photo(20, 16))], GREEDY, max_tokens=2)))
    np.testing.assert_allclose(*replies, atol=0.02)


@pytest.mark.exhaustive
def test_a_draft_head_drafts_at_the_positions_that_follow_an_image(load, tmp_path, monkeypatch):
    folder = tiny_vision_folder("qwen3_5", tmp_path)
    tensors = load_file(file := folder / "model.safetensors")
    text = {name.replace(".language_model", ""): each for name, each in tensors.items()}
    layer = heads.random_mtp(vision_model("qwen3_5").config.text_config.to_dict(), text)
    save_file(tensors | {name: each.float() for name, each in layer.items()}, file)
    lags, step, step_head = set(), CpuBackend.step, CpuBackend.step_head

    def noted(batch):
        if len(batch[0].tokens) < 5:
            lags.add(batch[0].start - batch[0].rope_positions[0])
        return batch

    monkeypatch.setattr(CpuBackend, "step", lambda s, batch: step(s, noted(batch)))
    with load("qwen3_5") as plain, LLM(folder, device="cpu", draft="mtp") as llm:
        monkeypatch.setattr(CpuBackend, "step_head", lambda s, g, b: step_head(s, g, noted(b)))
        chains = heads.forced_chains(llm, lambda chain: int(chain.logits[-1].argmax()))
        replies = [each.chat([said(A)], GREEDY, max_tokens=10) for each in (plain, llm)]
    assert outcome(replies[0]) == outcome(replies[1])
    assert chains and len(lags) == 1 and min(lags) > 0
