"""Chat templates: from a conversation to the prompt that a model was trained on."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.errors import SandboxError, TreadleError
from treadle.sandbox.limits import check_cancelled
from treadle.text.chat.markers import new_flag
from treadle.text.chat.reasoning import Tags, may_have_other_tags, tags_named_in
from treadle.text.vocabulary import refusing

if TYPE_CHECKING:
    from treadle.text.chat.reply import ReplyFormat
    from treadle.text.chat.tools.formats import CallFormat

Guard = Callable[[Any], Any]

# Where a message may have its reasoning. As in transformers, templates find it under the first two.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def unguarded(data: Any) -> Any:
    return data


@dataclass(frozen=True)
class ChatTemplates:
    """A model's Jinja templates, for plain chats and for those with tools."""

    default: str | None
    tool_use: str | None
    # Variables such as `bos_token`, with the text that each stands for.
    named_tokens: Mapping[str, str]
    stops: tuple[str, ...] = ()  # what ends a reply, in a format with no token for that
    rerank: str | None = None  # a GGUF's question, which has {query} and {document} and no Jinja
    # The repairs that `fitting.py` has found histories to need, without tools and with them.
    learnt: dict[bool, set[Any]] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def reasoning_tags(self) -> Tags | None:
        """What this model writes around its reasoning. Most templates tell without a rendering."""
        source = self.default or ""
        if may_have_other_tags(source):
            from treadle.text.chat.probing import Prober  # Few models pay for importing it.

            with suppress(SandboxError):  # a plain prompt has to work whatever the template does
                return Prober(source, self.named_tokens).reasoning_tags() or tags_named_in(source)
            check_cancelled()
        return tags_named_in(source)

    @cached_property
    def replies(self) -> "ReplyFormat":
        """How this model spells its answers and its calls."""
        from treadle.text.chat.probing import Prober  # Only chats pay for importing it.

        prober = Prober(self.tool_use or self.default or "", self.named_tokens)
        return prober.reply_format(self.reasoning_tags)

    @property
    def calls(self) -> "CallFormat":
        return self.check_calls()

    def check_calls(self) -> "CallFormat":
        """Refuse tools if the format of this model's calls is not known."""
        if self.replies.calls is None:
            raise TreadleError(
                "this model's chat template has a format of tool calls that treadle cannot read; "
                "send no tools, or use another template"
            )
        return self.replies.calls

    def source(self, has_tools: bool) -> str:
        if source := (has_tools and self.tool_use) or self.default:
            return source
        raise TreadleError(
            "this model has no chat template; give it a plain prompt, or use an instruct model"
        )

    def render(
        self, messages: Any, tools: Any, variables: Mapping[str, Any], guard: Guard = unguarded
    ) -> str:
        """The prompt's text. `guard` may change the messages, tools and variables first."""
        messages, tools = prepared(messages), as_plain(tools)
        if tools is not None and not _is_list_of_dicts(tools):
            raise TreadleError("tools must be a list of dicts; pass one JSON schema for each tool")
        return self.render_as_given(messages, tools or None, variables, guard)

    def render_as_given(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        variables: Mapping[str, Any],
        guard: Guard = unguarded,
    ) -> str:
        """The same for messages and tools that are JSON data, and are to stay as they are."""
        from treadle.text.chat.rendering import render  # Only chats pay for importing it.

        source, variables = self.source(has_tools=bool(tools)), as_plain(variables)
        continues = variables.pop("continue_final_message", False)
        context = {
            **self.named_tokens,
            "add_generation_prompt": not continues,
            "documents": None,
            **guard(variables),
            "messages": list(map(guard, messages)),
            "tools": guard(tools),
        }
        if not continues:
            return render(source, context)
        if context["add_generation_prompt"]:
            raise TreadleError("continue_final_message and add_generation_prompt are set; keep one")
        end = new_flag()
        context["messages"][-1] = _ending_in(context["messages"][-1], f"{end} ")
        text, found, rest = render(source, context).rpartition(end)
        if not found:
            raise TreadleError(
                "the chat template leaves out the final message, so continue_final_message cannot "
                "be obeyed; use a plain prompt"
            )
        return text if rest.startswith(" ") else text.rstrip()  # as the template trims messages

    def close(self) -> None:
        """End the processes that render templates, if any chat has started them."""
        if rendering := sys.modules.get("treadle.text.chat.rendering"):
            rendering.close_idle()


def _ending_in(message: dict[str, Any], end: str) -> dict[str, Any]:
    """A message with a mark at the end of its text, or of its reasoning if it has only that."""
    content = message.get("content")
    if message.get("tool_calls") or isinstance(content, dict):
        raise TreadleError("continue_final_message needs a final message of text alone; send that")
    if content and isinstance(content, list):
        *earlier, last = content
        return {**message, "content": [*earlier, {**last, "text": last["text"] + end}]}
    keys = [] if content else [key for key in REASONING_KEYS if message.get(key)]
    return message | {key: (message[key] or "") + end for key in keys or ["content"]}


def _strict_arguments(arguments: Any) -> Any:
    with refusing("a tool call's arguments are not JSON", "send a JSON object"):
        return json.loads(arguments or "{}") if isinstance(arguments, str | None) else arguments


def prepared(
    messages: Any, read_arguments: Callable[[Any], Any] = _strict_arguments
) -> list[dict[str, Any]]:
    """A checked copy, in the form that templates read."""
    if not (messages := as_plain(messages)) or not _is_list_of_dicts(messages):
        raise TreadleError("messages must be a list of dicts; pass at least one")
    return [_prepare(message, read_arguments) for message in messages]


def as_plain(data: Any) -> Any:
    """A copy as JSON data, since a template could call the methods of any other object."""
    with refusing("the chat is not JSON data", "use only dicts, lists, strings and numbers"):
        return json.loads(json.dumps(data))


def _is_list_of_dicts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _prepare(message: dict[str, Any], read_arguments: Callable[[Any], Any]) -> dict[str, Any]:
    """Check a message, and bring it from the form that clients send to the one templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise TreadleError('a message has no role; give it one, such as "user"')
    calls = message.get("tool_calls", [])
    if not _is_list_of_dicts(calls):
        raise TreadleError("a message's tool_calls are malformed; pass a list of dicts")
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message = {"thinking": reasoning, "content": "", **message, "reasoning_content": reasoning}
    if not calls and message["role"] in ("assistant", "tool"):  # which may have had nothing to say
        message.setdefault("content", "")
    if not isinstance(message.get("content", "" if calls else None), str | list | dict):
        raise TreadleError("a message has no usable content; give it a string or a list of parts")
    for call in calls:
        function = call.get("function", call)
        if not isinstance(function, dict):
            raise TreadleError("a tool call's function is malformed; give its name and arguments")
        function["arguments"] = read_arguments(function.get("arguments"))
    return message
