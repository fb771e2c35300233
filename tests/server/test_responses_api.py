"""/v1/responses, through OpenAI's client."""

import json
import random

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, Field, TypeAdapter
from support.calls import (
    ARGUMENTS,
    BROKEN_CALL,
    CALL,
    LONG_CALL,
    LONG_TEXT,
    PARAMETERS,
    call_of,
    saying,
)
from support.replies import text_in

from treadle import Sampling
from treadle.server.apis.blocks import Block
from treadle.server.apis.responses.body import ResponsesBody
from treadle.server.apis.responses.output import call_item
from treadle.server.apis.responses.store import ResponseStore
from treadle.server.apis.responses.tools import Custom, Offered
from treadle.server.errors import ApiError

HELLO = [{"role": "user", "content": "Hello"}]
FIND = {"type": "function", "name": "find", "parameters": PARAMETERS}
WAIT = {"type": "function", "name": "wait"}
PATCH = {"type": "custom", "name": "patch"}
TOOLS = [FIND, WAIT]
EVENT = TypeAdapter(ResponseStreamEvent)


def streamed(server, **settings):
    """The events, which have to fit the client's types and its order."""
    with server.client.responses.stream(model="any", **settings) as stream:
        events = [EVENT.validate_python(event.to_dict(warnings=False)) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def deltas_of(events, name):
    return [event.delta for event in events if event.type == f"response.{name}.delta"]


@pytest.fixture(params=["whole", "streamed"])
def create(request, server):
    def create(input="Hello", max_output_tokens=400, extra=None, **settings):
        settings |= {"input": input, "max_output_tokens": max_output_tokens, "extra_body": extra}
        if request.param == "whole":
            response = server.client.responses.create(model="any", **settings)
            return Response.model_validate(response.to_dict())
        *events, last = streamed(server, **settings)
        assert "".join(deltas_of(events, "output_text")) == last.response.output_text
        return last.response

    return create


def types_of(response):
    return [item.type for item in response.output]


def translated(input, store=None, **fields):
    body = ResponsesBody.model_validate({"input": input, **fields})
    return body.translated(store or ResponseStore()).chat


def test_a_response_equals_the_python_apis_reply(create, server, llm):
    system = {"role": "system", "content": "Be brief."}
    expected = llm.chat([system, *HELLO], Sampling(seed=3, top_p=0.9), max_tokens=20)
    response = create(instructions="Be brief.", top_p=0.9, max_output_tokens=20, extra={"seed": 3})
    assert (response.output_text, response.status) == (expected.text, "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.instructions, response.top_p, response.model) == ("Be brief.", 0.9, "tiny")
    assert response.usage.total_tokens == expected.prompt_tokens + 20
    counted = server.client.responses.input_tokens.count(instructions="Be brief.", input="Hello")
    assert counted.input_tokens == response.usage.input_tokens == expected.prompt_tokens


def test_logprobs_are_those_of_the_python_api(create, llm):
    expected = llm.chat(HELLO, Sampling(top_k=1, logprobs=2), max_tokens=6)
    [message] = create(max_output_tokens=6, top_logprobs=2, extra={"top_k": 1}).output
    entries = message.content[0].logprobs
    assert [entry.logprob for entry in entries] == [each.chosen for each in expected.logprobs]
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_the_clients_structured_output_works(server):
    class Town(BaseModel):
        name: str = Field(max_length=8)
        is_large: bool

    parse = server.client.responses.parse
    response = parse(model="any", input="Hello", text_format=Town, extra_body={"seed": 1})
    assert isinstance(response.output_parsed, Town)


def test_a_history_is_the_same_whether_sent_stored_or_referred_to(create):
    first = create(tools=TOOLS, instructions="Once", extra=saying(f"So:\n{CALL}\n{CALL}"))
    _, *calls = first.output
    assert (first.output_text, first.status) == ("So:", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("find", ARGUMENTS)] * 2
    assert calls[0].call_id != calls[1].call_id
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "7"} for c in calls]
    sent = [item.to_dict() for item in first.output]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    settings = {"tools": TOOLS, "max_output_tokens": 5, "extra": {"seed": 1}}
    seconds = [
        create([*HELLO, *sent, *results], **settings),
        create([*HELLO, *references, *results], **settings),
        create(results, previous_response_id=first.id, **settings),
    ]
    assert len({(each.output_text, each.usage.input_tokens) for each in seconds}) == 1
    usage = seconds[-1].usage
    assert usage.input_tokens_details.cached_tokens == usage.input_tokens - 1


def test_a_stored_response_can_be_retrieved_and_deleted(create, server):
    responses = server.client.responses
    first = create(max_output_tokens=3)
    second = create(previous_response_id=first.id, max_output_tokens=3)
    assert responses.retrieve(first.id).output_text == first.output_text
    responses.delete(first.id)
    for gone in (first, create(store=False, max_output_tokens=1)):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="not stored") as refusal:
            create(previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"
    third = create(previous_response_id=second.id, max_output_tokens=1)
    assert third.usage.input_tokens > second.usage.input_tokens > first.usage.input_tokens


@pytest.mark.parametrize("limits", [{"max_responses": 2}, {"max_bytes": 2500}])
def test_the_store_drops_what_was_used_least_recently(limits):
    def add(name, size=1000):
        store.add({"id": name, "output": [{"id": f"{name}1"}]}, ["x" * size])

    store = ResponseStore(**limits)
    add("a")
    add("b")
    store.item("a1")
    add("c")
    assert store.get("a") and store.get("c")
    with pytest.raises(ApiError):
        store.get("b")
    with pytest.raises(ApiError):
        store.item("b1")


def test_references_cannot_make_a_conversation_of_any_size():
    store = ResponseStore()
    store.add({"id": "a", "output": [{"id": "a1", "role": "user", "content": "x" * 10**6}]}, [])
    with pytest.raises(ApiError, match="too long"):
        translated([{"id": "a1"}] * 5000, store)


def test_tool_choice_is_enforced(create):
    [call] = create(tools=TOOLS, tool_choice={"type": "function", "name": "find"}).output
    assert call.name == "find" and json.loads(call.arguments)["count"] in (4, 5)
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [WAIT]}
    [call] = create(tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False).output
    assert (call.name, call.arguments) == ("wait", "{}")
    assert create(tools=TOOLS, tool_choice="none", extra=saying(CALL)).output_text == CALL


def test_events_come_in_order_and_arguments_in_parts(server):
    events = streamed(server, input="Hello", tools=TOOLS, extra_body=saying(f"So:\n{LONG_CALL}"))
    names = [(event.type, getattr(event, "output_index", "")) for event in events]
    assert [f"{name.removeprefix('response.')} {n}" for name, n in dict.fromkeys(names)] == [
        *("created ", "in_progress ", "output_item.added 0", "content_part.added 0"),
        *("output_text.delta 0", "output_text.done 0", "content_part.done 0", "output_item.done 0"),
        *("output_item.added 1", "function_call_arguments.delta 1"),
        *("function_call_arguments.done 1", "output_item.done 1", "completed "),
    ]
    parts = deltas_of(events, "function_call_arguments")
    assert len(parts) > 1 and json.loads("".join(parts)) == {"zip": LONG_TEXT}


def test_a_call_that_breaks_off_is_not_in_the_response(create):
    response = create(tools=TOOLS, extra=saying(BROKEN_CALL))
    assert (types_of(response), response.output_text) == (["message"], BROKEN_CALL)
    response = create(tools=TOOLS, max_output_tokens=100, extra=saying(LONG_CALL))
    assert (types_of(response), response.status) == (["message"], "incomplete")


@pytest.mark.parametrize("summary", [None, "auto"])
def test_reasoning_is_an_item_that_can_be_sent_back(create, thinking, summary):
    extra = {name: value for name, value in thinking.items() if name != "reasoning_effort"}
    asked = {"effort": "high", "summary": summary}
    response = create(reasoning=asked, include=["reasoning.encrypted_content"], extra=extra)
    thought, message = response.output
    [part] = thought.summary if summary else thought.content
    assert (part.text, response.output_text) == ("Well", "Yes")
    assert response.usage.output_tokens_details.reasoning_tokens == 2
    for kept in ({"summary", "content"}, {"encrypted_content"}):
        sent = thought.model_dump(include={"type", *kept})
        _, said = translated([*HELLO, sent, message.to_dict()]).messages
        assert (said.reasoning_content, text_in(said)) == ("Well", "Yes")


def test_the_tools_of_codex_are_called_in_their_own_forms(create):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    tools = [
        PATCH | {"format": grammar},
        {"type": "namespace", "name": "maps", "description": "Maps", "tools": [FIND]},
        {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
        {"type": "web_search", "external_web_access": False},
    ]
    calls = [("patch", {"input": 'a "b"\n'}), ("maps__find", ARGUMENTS), ("tool_search", {"q": 1})]
    response = create(tools=tools, extra=saying("".join(call_of(*call) for call in calls)))
    patch, find, search = response.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", 'a "b"\n')
    assert (find.type, find.namespace, find.name) == ("function_call", "maps", "find")
    assert (search.type, search.arguments) == ("tool_search_call", {"q": 1})

    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [WAIT]}
    added = {"type": "additional_tools", "role": "developer", "tools": [FIND, WAIT]}
    sent = [item.to_dict() for item in response.output]
    chat = translated([*HELLO, *sent, found, added], tools=tools)
    names = [tool.function.name for tool in chat.tools]
    assert names == ["patch", "maps__find", "tool_search", "wait", "find"]
    assert "start:" in str(chat.tools[0].function.parameters)
    _, said, result = chat.messages
    assert [call.function.name for call in said.tool_calls] == names[:3]
    assert said.tool_calls[0].function.arguments == calls[0][1] and "wait" in text_in(result)


@pytest.mark.parametrize("seed", range(5))
def test_a_custom_tools_input_streams_however_its_json_is_cut(seed):
    arguments, chance = json.dumps({"input": LONG_TEXT}, ensure_ascii=False), random.Random(seed)
    item, events = call_item(Block(0, "call"), Offered(Custom(name="patch"))), []
    while arguments:
        size = chance.randint(1, 4)
        events += item.grown(arguments[:size])
        arguments = arguments[size:]
    assert "".join(event["delta"] for event in events) == LONG_TEXT


def test_a_response_repeats_its_request_in_valid_json(server):
    tool = FIND | {"parameters": {"properties": {"n": {"maximum": float("inf")}}}}
    body = {"input": "Hello", "tools": [tool], "metadata": {"a": "b"}, "max_output_tokens": 1}
    response = server.ask("/v1/responses", body).json
    assert (response["tools"][0]["name"], response["metadata"]) == ("find", {"a": "b"})


IMAGE = {"type": "input_image", "image_url": "data:,"}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "takes no images"),
        ({"input": [{"type": "computer_call"}]}, "input.0: the type 'computer_call'"),
        ({"input": [{"type": "reasoning", "encrypted_content": "treadle:?"}]}, "encrypted_content"),
        ({"input": []}, "no input"),
        ({"input": 3}, "input"),
        ({"input": "0" * 2000, "truncation": "auto"}, "truncation is not supported"),
        ({"tools": [{"type": "web_search"}]}, "web_search is not supported"),
        ({"tools": [{"type": "file_search"}]}, "'file_search'"),
        ({"tools": [{"type": "tool_search"}]}, "tools.0.execution"),
        ({"tools": [FIND, FIND]}, "same name"),
        ({"tool_choice": {"type": "mcp"}}, "tool_choice: the type 'mcp'"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(server, fields, named):
    response = server.ask("/v1/responses", {"input": "Hello", "stream": True, **fields})
    assert response.status == 400 and named in response.json["error"]["message"]
