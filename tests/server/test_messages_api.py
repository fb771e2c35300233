"""/v1/messages, through Anthropic's client."""

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, Field, TypeAdapter
from support.calls import ARGUMENTS, BROKEN_CALL, CALL, LONG_CALL, LONG_TEXT, PARAMETERS, saying
from support.manual import examples
from support.replies import text_in

from treadle import Sampling
from treadle.server.apis.messages.body import MessagesBody, thinking_only_if_asked
from treadle.server.bodies.chat import ChatBody

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "find", "input_schema": PARAMETERS}, {"name": "wait", "input_schema": {}}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
EVENT = TypeAdapter(RawMessageStreamEvent)


def client_of(server, api_key="sesame"):
    return anthropic.Anthropic(base_url=server.url, api_key=api_key, max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


def streamed(client, **settings):
    """The message as the client puts it together, and the events, which have to fit its types."""
    with client.messages.stream(model="any", **settings) as stream:
        raw = [event for event in stream if event.type.startswith(("message_", "content_block_"))]
        events = [EVENT.validate_python(event.to_dict()) for event in raw]
        return stream.get_final_message(), events


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def create(messages=HELLO, max_tokens=400, extra=None, **settings):
        settings |= {"messages": messages, "max_tokens": max_tokens, "extra_body": extra}
        if request.param == "streamed":
            return streamed(client, **settings)[0]
        return Message.model_validate(client.messages.create(model="any", **settings).to_dict())

    return create


@pytest.fixture
def well_yes(thinking):
    return {name: value for name, value in thinking.items() if name != "reasoning_effort"}


def types_of(message):
    return [block.type for block in message.content]


def test_a_message_equals_the_python_apis_reply(create, client, llm):
    system = {"role": "system", "content": "Be brief. " * 30}
    expected = llm.chat([system, *HELLO], Sampling(seed=3, top_k=40), max_tokens=20)
    for _ in range(2):
        message = create(system=system["content"], max_tokens=20, extra={"seed": 3, "top_k": 40})
    assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, expected.prompt_tokens - 1)
    assert usage.output_tokens == 20
    counted = client.messages.count_tokens(model="any", system=system["content"], messages=HELLO)
    assert counted.input_tokens == expected.prompt_tokens


def test_each_stop_has_its_reason(create):
    message = create(extra=saying("One, two. Three"), stop_sequences=["!", "."])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ".")
    assert message.content[0].text == "One, two"
    message = create(extra=saying("One"), stop_sequences=["."])
    assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)
    message = create([{"role": "user", "content": "0" * 970}], extra={"ignore_eos": True})
    assert message.stop_reason == "model_context_window_exceeded"


def test_calls_are_blocks_and_the_next_turn_reuses_the_prompt(create):
    first = create(tools=TOOLS, extra=saying(f"So:\n{CALL}\n{CALL}"))
    text, *calls = first.content
    assert (text.text, first.stop_reason) == ("So:", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("find", ARGUMENTS)] * 2
    assert calls[0].id != calls[1].id
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "7"} for call in calls]
    second = create(
        [*HELLO, first.to_param(), {"role": "user", "content": results}], 1, tools=TOOLS
    )
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.cache_read_input_tokens >= prompt - 2  # the template's tags of reasoning


def test_the_clients_tool_runner_goes_on_without_a_thread(client):
    @anthropic.beta_tool
    def find(zip: str, count: int) -> str:
        """Finds."""
        found.append({"zip": zip, "count": count})
        return "7"

    found, settings = [], {"max_tokens": 99, "max_iterations": 4, "extra_body": saying(CALL)}
    runner = client.beta.messages.tool_runner(model="any", messages=HELLO, tools=[find], **settings)
    prompts = [each.usage.input_tokens + each.usage.cache_read_input_tokens for each in runner]
    assert len(prompts) == 4 and prompts == sorted(set(prompts)) and found[:3] == [ARGUMENTS] * 3


def test_tool_choice_is_enforced(create):
    [call] = create(tools=TOOLS, tool_choice={"type": "tool", "name": "find"}).content
    assert call.name == "find" and call.input["count"] in (4, 5)
    once = {"type": "any", "disable_parallel_tool_use": True}
    assert types_of(create(tools=TOOLS, tool_choice=once, extra={"seed": 1})) == ["tool_use"]
    [text] = create(tools=TOOLS, tool_choice={"type": "none"}, extra=saying(CALL)).content
    assert text.text == CALL


def test_events_come_in_order_and_arguments_in_parts(client):
    settings = {"tools": TOOLS, "extra_body": saying(f"So:\n{LONG_CALL}")}
    message, events = streamed(client, messages=HELLO, max_tokens=400, **settings)
    assert message.content[1].input == {"zip": LONG_TEXT}
    names = [(event.type, getattr(event, "index", None)) for event in events]
    blocks = [(f"content_block_{step}", n) for n in (0, 1) for step in ("start", "delta", "stop")]
    ending = [("message_delta", None), ("message_stop", None)]
    assert list(dict.fromkeys(names)) == [("message_start", None), *blocks, *ending]
    assert names.count(("content_block_delta", 1)) > 1


def test_a_call_that_breaks_off_is_never_offered_for_use(server, client, create):
    assert create(tools=TOOLS, max_tokens=100, extra=saying(LONG_CALL)).stop_reason == "max_tokens"
    settings = {"tools": TOOLS, "extra_body": saying(BROKEN_CALL), "max_tokens": 400}
    [text] = client.messages.create(model="any", messages=HELLO, **settings).content
    assert text.text == BROKEN_CALL
    with pytest.raises(anthropic.APIStatusError, match="malformed call of find") as failure:
        streamed(client, messages=HELLO, **settings)
    assert failure.value.body["error"]["type"] == "api_error"
    assert server.metric("errors_total", status="422")
    assert not server.metric("errors_total", status="500")


@pytest.mark.parametrize(("display", "shown"), [("summarized", "Well"), ("omitted", "")])
def test_thinking_is_a_block_that_can_be_sent_back(create, well_yes, display, shown):
    message = create(thinking=THINKING | {"display": display}, extra=well_yes)
    thought, text = message.content
    assert (thought.thinking, text.text) == (shown, "Yes") and thought.signature
    assert message.usage.output_tokens_details.thinking_tokens == 2
    sent = {"role": "assistant", "content": [block.to_dict() for block in message.content]}
    assert translated(messages=[*HELLO, sent, *HELLO]).messages[1].reasoning_content == "Well"


def test_thinking_keeps_to_its_budget(create):
    message = create(thinking=THINKING | {"budget_tokens": 5}, extra=saying("Yes") | {"seed": 1})
    assert types_of(message) == ["thinking", "text"] and message.content[1].text == "Yes"
    assert message.usage.output_tokens < 15


def test_a_prefill_is_continued(create, llm):
    messages = [*HELLO, {"role": "assistant", "content": "The answer is"}]
    prompt = llm.tokenizer.encode_chat(messages, continue_final_message=True)
    message = create(messages, extra=saying(" 4"))
    assert message.content[0].text == " 4"
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == len(prompt)


def test_the_clients_structured_output_works(client):
    class Town(BaseModel):
        is_large: bool = Field(description="Whether it is")

    message = client.messages.parse(model="any", messages=HELLO, max_tokens=200, output_format=Town)
    assert isinstance(message.parsed_output, Town)


def translated(**fields):
    return MessagesBody.model_validate({"messages": HELLO, **fields}).for_chat()


def test_every_block_reaches_the_chat():
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    document = {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}}
    found = {"type": "search_result", "title": "C", "source": "D", "content": [text("E")]}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True}
    result["content"] = [found, {"type": "tool_reference", "tool_name": "wait"}]
    reply = [
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "thinking", "thinking": "Hm", "signature": "foreign"},
        {"type": "tool_use", "id": "toolu_1", "name": "find", "input": ARGUMENTS},
    ]
    chat = translated(
        system=[text("x-anthropic-billing-header: cc_version=2.1; cch=a5145;"), text("Be brief")],
        messages=[
            {"role": "user", "content": [document, text("Why?")]},
            {"role": "assistant", "content": reply},
            {"role": "user", "content": [result, text("Go on")]},
            {"role": "system", "content": "Late"},
            {"role": "assistant", "content": ""},
        ],
    )
    assert [(message.role, text_in(message)) for message in chat.messages] == [
        ("system", "Be brief"),
        ("user", "A\nB\nWhy?"),
        ("assistant", ""),
        ("tool", "Error:\nC\nD\nE\nThe tool wait is available."),
        ("user", "Go on"),
        ("system", "Late"),
    ]
    [call] = (said := chat.messages[2]).tool_calls
    assert (said.reasoning_content, call.function.arguments) == ("Hm", ARGUMENTS)
    assert call.id == chat.messages[3].tool_call_id and not chat.continue_final_message


def test_what_is_not_sent_is_left_to_the_servers_defaults():
    unset = ChatBody.model_fields.keys() - translated().model_fields_set
    assert unset >= {"temperature", "max_tokens", "stop", "enable_thinking", "reasoning_budget"}


def test_effort_and_the_fields_of_a_chat_are_not_lost():
    def variables(**fields):
        return thinking_only_if_asked(translated(**fields)).variables

    effort = {"output_config": {"effort": "low"}}
    assert variables(**effort) == {"enable_thinking": False, "reasoning_effort": "low"}
    assert variables(**effort, thinking=THINKING)["enable_thinking"]
    assert variables(chat_template_kwargs={"thinking": True}) == {"thinking": True}
    assert not translated(parallel_tool_calls=False).parallel_tool_calls


def test_what_claude_code_sends_is_answered(client):
    stream = client.beta.messages.create(
        model="claude-opus",
        max_tokens=128_000,
        messages=[*HELLO, {"role": "system", "content": [{"type": "text", "text": "Late"}]}],
        tools=[TOOLS[0], TOOLS[1] | {"defer_loading": True}],
        metadata={"user_id": "someone"},
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "medium"},
        stream=True,
        extra_body=saying(CALL) | {"reasoning_budget": 3},
    )
    assert list(stream)[-2].delta.stop_reason == "tool_use"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
PDF = {"type": "document", "source": {"type": "base64", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "takes no images"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, "source: the type 'base64'"),
        ({"messages": [{"role": "user", "content": [3]}]}, "messages.0.content.0"),
        ({"messages": [{"role": "user", "content": "0" * 2000}]}, "prompt is too long"),
        ({"messages": []}, "messages"),
        ({"tools": [{"type": "web_search_20250305", "name": "web"}]}, "'web_search_20250305'"),
        ({"tools": [{"name": "a b"}]}, "tools.0.name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "other"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"temperature": "hot"}, "temperature"),
        ({"logprobs": True}, "logprobs"),
        ({"n": 2}, "n above 1"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(server, fields, named):
    response = server.ask("/v1/messages", {"messages": HELLO, "stream": True, **fields})
    error = ErrorResponse.model_validate(response.json).error
    assert (response.status, error.type) == (400, "invalid_request_error")
    assert named in error.message


def test_the_key_is_taken_from_its_header(keyed_server):
    assert client_of(keyed_server).messages.create(model="any", messages=HELLO, max_tokens=1).id
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client_of(keyed_server, "wrong").models.list()
    assert ErrorResponse.model_validate(refusal.value.body).error.type == "authentication_error"


def test_the_manuals_examples_run(server, capsys):
    for example in examples("agent-apis.md", "python"):
        exec(example.replace("http://127.0.0.1:8000", server.url), {})
        assert capsys.readouterr().out.strip()
