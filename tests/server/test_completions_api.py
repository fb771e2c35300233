import math

import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import tiny
from transformers import AutoModelForCausalLM

from treadle import LLM, Sampling

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of completions

PROMPT = "The loom 🦙 weaves"


@pytest.fixture
def complete(server):
    return lambda **settings: server.client.completions.create(model="tiny", **settings)


def test_a_batch_streams_as_it_comes_whole(complete, llm):
    prompts = ["One", "Two three"]
    expected = [each.text for each in llm.generate(prompts, Sampling(seed=1), max_tokens=16, n=2)]
    reply = complete(prompt=prompts, seed=1, n=2)
    assert [choice.text for choice in reply.choices] == expected
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (3, 67)
    ids = [llm.tokenizer.encode(prompt) for prompt in prompts]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = complete(prompt=ids, seed=1, n=2, **options)
    texts = [""] * 4
    for [choice] in (chunk.choices for chunk in chunks):
        texts[choice.index] += choice.text
    assert texts == expected and (last.choices, last.usage.total_tokens) == ([], 67)


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt_as_transformers_does(
    complete, llm, model_folder, max_tokens, stream
):
    tokens = llm.tokenizer.encode(PROMPT)
    judged = tiny.judged(AutoModelForCausalLM.from_pretrained(model_folder), tokens)
    expected = torch.tensor(judged).log_softmax(-1)[:-1]
    reply = complete(prompt=PROMPT, echo=True, logprobs=1, max_tokens=max_tokens, stream=stream)
    [choice] = (next(reply) if stream else reply).choices
    scores, count = choice.logprobs, len(tokens)
    assert choice.text.startswith(PROMPT) and len(scores.tokens) == count + max_tokens
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    chosen = expected[range(count - 1), tokens[1:]].tolist()
    assert scores.token_logprobs[1:count] == pytest.approx(chosen, abs=0.02)
    best = [max(top.values()) for top in scores.top_logprobs[1:count]]
    assert best == pytest.approx(expected.max(-1).values.tolist(), abs=0.02)
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


@pytest.mark.parametrize("echo", [False, True])
def test_a_healed_token_begins_within_the_prompt(complete, llm, echo):
    last = llm.tokenizer.decode(llm.tokenizer.encode(PROMPT)[-1:])
    healing = {"extra_body": {"token_healing": True}, "logprobs": 0, "max_tokens": 2}
    scores = complete(prompt=PROMPT, echo=echo, **healing).choices[0].logprobs
    start = len(PROMPT) - len(last)
    assert scores.text_offset[-2:] == [start, start + len(scores.tokens[-2])]


def test_tabbyapis_names_reach_the_samplers(complete, llm):
    usual = {"temperature": 0.7, "seed": 5, "min_p": 0.1, "xtc_probability": 0.5}
    [banned] = llm.generate(PROMPT, Sampling(**usual), max_tokens=1).tokens
    ours = {"typical_p": 0.5, "repetition_penalty": 0.5, "logit_bias": {banned: -math.inf}}
    ours |= {"dry_multiplier": 9, "dry_sequence_breakers": ["e"]}
    theirs = {"typical": 0.5, "rep_pen": 0.5, "custom_token_bans": str(banned), "top_k": -1}
    theirs |= {"dry_multiplier": 9, "dry_sequence_breakers": '["e"]', "grammar_string": ""}
    expected = llm.generate(PROMPT, Sampling(**usual, **ours), max_tokens=16)
    assert complete(prompt=PROMPT, extra_body=usual | theirs).choices[0].text == expected.text


@pytest.mark.parametrize("max_tokens", [9, 10, 11])
def test_a_reply_ends_at_the_limit(complete, max_tokens):
    reply = complete(prompt=[7] * 990, max_tokens=max_tokens, extra_body={"ban_eos_token": True})
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.completion_tokens == min(max_tokens, 10)


@pytest.mark.parametrize("size", [1000, 1001])
def test_a_prompt_with_no_room_is_refused_before_streaming(complete, size):
    with pytest.raises(openai.BadRequestError, match="limit of 1000") as refusal:
        complete(prompt=[[7], [7] * size], stream=True)
    assert refusal.value.code == "context_length_exceeded"
    assert complete(prompt=[7] * 999).usage.completion_tokens == 1


def test_tokens_and_models(server, llm):
    tokens = llm.tokenizer.encode(PROMPT)
    assert server.ask("/tokenize", {"prompt": PROMPT}).json == {
        "tokens": tokens,
        "count": len(tokens),
    }
    assert server.ask("/detokenize", {"tokens": tokens}).json == {"text": PROMPT}
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 1000)
    assert server.client.models.retrieve("tiny") == model


def test_the_model_picks_an_adapter(serving, model_folder, tmp_path):
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    get_peft_model(base, config).save_pretrained(tmp_path)
    with LLM(model_folder, device="cpu", lora={"sql": tmp_path}) as llm:
        expected = [llm.generate(PROMPT, max_tokens=16, lora=each).text for each in (None, "sql")]
    with serving("--lora", f"sql={tmp_path}") as server:
        create = server.client.completions.create
        names = [model.id for model in server.client.models.list()]
        assert [create(model=name, prompt=PROMPT).choices[0].text for name in names] == expected
        assert expected[0] != expected[1]
        with pytest.raises(openai.NotFoundError, match="use tiny, sql"):
            create(model="sequel", prompt=PROMPT)
