import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.errors import TreadleError
from treadle.text.stream import TextStream

NAMES = ["smol/json", "spm/model", "spm/json"]
repeatable = settings(derandomize=True, deadline=None, max_examples=100)


def run(tokenizer, ids, stop=(), context=()):
    """Each piece of text, the last from `finish`, and whether a stop string was seen."""
    stream = TextStream(tokenizer, context, stop)
    return [*map(stream.push, ids), stream.finish()], stream.stopped


@pytest.mark.parametrize("name", NAMES)
@repeatable
@given(
    prompt=st.sampled_from(["", "the", "the<|im_start|>", "🦙 " * 9]),
    ids=st.lists(st.integers(0, 381) | st.integers(0, 3)),
    stop=st.sampled_from([(), ["the" * 9]]),
)
def test_the_stream_joins_to_the_unstreamed_text(ours, name, prompt, ids, stop):
    tokenizer = ours[name]
    context = tokenizer.encode(prompt)
    ids = ids + tokenizer.encode("e", continues=True)  # so that no character is left unfinished
    pieces, _ = run(tokenizer, ids, stop, context)
    whole = tokenizer.decode(context + ids, special=False)
    assert tokenizer.decode(context, special=False) + "".join(pieces) == whole


@pytest.mark.parametrize("name", NAMES)
@repeatable
@given(
    text=st.text("the 🦙", max_size=30),
    stop=st.lists(st.text("the 🦙", min_size=1, max_size=4), max_size=4),
)
def test_stops_agree_with_searching_the_text_after_each_token(ours, name, text, stop):
    tokenizer = ours[name]
    ids = tokenizer.encode(text)
    stream, sent = TextStream(tokenizer, [], stop), ""
    for count, token in enumerate(ids, start=1):
        sent += stream.push(token)
        so_far = tokenizer.decode(ids[:count], special=False).rstrip("\ufffd")
        starts = [so_far.find(string) for string in stop if string in so_far]
        assert stream.stopped == bool(starts)
        if starts:
            assert sent + stream.push(token) + stream.finish() == so_far[: min(starts)]
            return
        doubtful = (i for i in range(len(so_far)) if any(s.startswith(so_far[i:]) for s in stop))
        assert sent == so_far[: next(doubtful, None)]
    assert sent + stream.finish() + stream.finish() == text


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("stop", "expected", "stopped"),
    [
        ("<|im_start|>", "the end\n", True),
        ("<|im_", "the end\n", True),
        ("d\n<|im_start|>user", "the en", True),
        ("start|>us", "the end\n", True),
        ("\nuser", "the end", True),
        ("\n<|im_start|>users!", "the end\nusers", False),
        ("", "the end\nusers", False),
    ],
)
def test_stops_see_special_tokens_and_see_past_them(ours, name, stop, expected, stopped):
    pieces, was_stopped = run(ours[name], ours[name].encode("the end\n<|im_start|>users"), [stop])
    assert ("".join(pieces), was_stopped) == (expected, stopped)


def test_a_character_comes_whole_even_if_the_prompt_began_it(ours):
    tokenizer = ours["spm/model"]
    ids = tokenizer.encode("🦙")
    assert run(tokenizer, ids[-2:], context=ids[:-2])[0] == ["", "🦙", ""]
    assert run(tokenizer, ids[-4:-1])[0] == ["", "", "", ""]


def test_invalid_bytes_do_not_pile_up(ours):
    lead_byte = ours["spm/model"].encode("🦙")[-4]
    assert run(ours["spm/model"], [lead_byte] * 50)[0] == ["", *["\ufffd"] * 49, ""]


def test_a_stop_string_in_the_prompt_does_not_count(ours):
    tokenizer = ours["smol/json"]
    pieces, _ = run(tokenizer, tokenizer.encode("b"), ["ab"], tokenizer.encode("aba"))
    assert pieces == ["b", ""]


def test_bad_input_is_refused(ours):
    tokenizer = ours["spm/model"]
    with pytest.raises(TreadleError, match="not a string"):
        TextStream(tokenizer, [], [1])
    stream = TextStream(tokenizer, [tokenizer.size])
    with pytest.raises(TreadleError, match="not a token id"):
        stream.push(tokenizer.size)
