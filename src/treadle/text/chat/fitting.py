"""Fitting a history to a chat template, so that all of it reaches the prompt.

A template takes a history whole if it renders it, and shows a marker in place of each text, call
and tool. A history that it does not take whole gets the fewest repairs that it needs. Which repairs
can help is learnt once for each template, from small probes, so a long history is rendered only a
few times.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial, reduce
from itertools import combinations
from typing import TypeVar

from treadle.errors import HostError, SandboxError, TreadleError
from treadle.text.chat import repairs
from treadle.text.chat.history import History, Message
from treadle.text.chat.markers import new_flag
from treadle.text.chat.repairs import REPAIRS, Repair
from treadle.text.chat.templates import ChatTemplates

_T = TypeVar("_T")

_MAX_NEW_REPAIRS = 3  # for one probe
# With a NUL for its random flag, since a pattern for each chat would be compiled and then kept.
_MARKER = re.compile(r"\0(\d+)x", re.IGNORECASE)
_OPENER_REACH = 128  # characters before the reasoning, within which its opener begins
# Probes cannot foresee these, as they depend on the tools' schemas and on what the messages say.
_FURTHER_REPAIRS: tuple[set[Repair], ...] = (
    set(),
    {repairs.write_images},
    {repairs.describe_tools},
    {repairs.describe_tools, repairs.flatten_schemas},
    {repairs.write_tools},
    {repairs.write_reasoning},
    REPAIRS.keys()
    - {repairs.arguments_as_text, repairs.null_beside_calls, repairs.content_as_parts},
)


class _MisfitError(TreadleError):
    """The template refuses a history, or leaves some of it out."""


@contextmanager
def _as_misfit() -> Iterator[None]:
    try:
        yield
    except (HostError, SandboxError):  # which say nothing of what the template takes
        raise
    except TreadleError as error:
        raise _MisfitError(str(error)) from error


def fit(history: History, encode: Callable[[History], _T]) -> _T:
    """What `encode` makes of the history, once that is repaired as its template needs."""
    misfits: list[History] = []

    def attempt(repaired: History) -> _T:
        if repaired in misfits:
            raise _MisfitError("it was tried")
        misfits.append(repaired)
        with _as_misfit():
            _check_shown(repaired)
            outcome = encode(repaired)
        misfits.pop()
        return outcome

    try:
        return attempt(_repaired(history, ()))
    except _MisfitError as error:
        refusal = TreadleError(str(error))
    known = _helpful_repairs(history.chat, bool(history.tools))
    for further in _FURTHER_REPAIRS:
        with suppress(_MisfitError):
            return _with_fewest(history, known | further, attempt)
    raise refusal


def _with_fewest(history: History, chosen: set[Repair], attempt: Callable[[History], _T]) -> _T:
    """The outcome under those of the repairs that are needed. Others could change the prefix."""
    outcome = attempt(fitted := _repaired(history, chosen))
    for repair in sorted(filter(chosen.__contains__, REPAIRS), key=REPAIRS.__getitem__)[::-1]:
        with suppress(_MisfitError):
            if (lighter := _repaired(history, chosen - {repair})) != fitted:
                outcome = attempt(lighter)
            chosen, fitted = chosen - {repair}, lighter
    return outcome


def _repaired(history: History, chosen: Collection[Repair]) -> History:
    # Many templates would print any role, though their model has never seen that of tools.
    if "tool" not in history.chat.source(bool(history.tools)).lower():
        chosen = {*chosen, repairs.write_results}
    return reduce(lambda h, repair: repair(h) if repair in chosen else h, REPAIRS, history)


def _check_shown(history: History) -> None:
    """Refuse a history of which the template would leave something out."""
    flag, names = new_flag(), list[str]()

    def marker(name: str) -> str:
        names.append(name)
        return f"{flag}{len(names) - 1}x"

    def traced(message: Message) -> Message:
        name, content = f"a message of the role {message['role']!r:.20}", message["content"]
        trace = partial(history.images.with_texts, replacement=partial(marker, name))
        if isinstance(content, list):
            content = [{**part, "text": trace(part["text"])} for part in content]
        elif content and message["role"] == "system":  # it may hold switches for the template
            content = str(content) + marker(name)
        elif content:
            content = trace(str(content))
        return {**message, "content": content}

    def traced_call(call: Message) -> Message:
        function, mark = call["function"], marker("a tool call")
        is_text = isinstance(function["arguments"], str)
        arguments = f'{{"key": "{mark}"}}' if is_text else {"key": mark}
        is_in_id = f".{function['name']}:" in str(call.get("id"))  # where Kimi K2 has it
        name = function["name"] if is_in_id else marker("the name of a tool call")
        return {**call, "function": {"name": name, "arguments": arguments}}

    tracer = history.with_messages(map(traced, history.messages)).with_calls(traced_call)
    tracer = tracer.with_functions(lambda tool: {**tool, "name": marker("a tool")})
    try:
        text = tracer.render()
    except TreadleError as error:  # a template may quote its input
        raise type(error)(_MARKER.sub("...", str(error).replace(flag, "\0"))) from error
    shown = set(map(int, _MARKER.findall(text.replace("\0", "").replace(flag, "\0"))))
    if lost := next((name for number, name in enumerate(names) if number not in shown), None):
        raise TreadleError(
            f"the chat template leaves out {lost}; change the messages to suit this model, "
            "or use another template with --chat-template"
        )
    if history.open_thoughts and (tags := history.chat.reasoning_tags):
        before = text.rstrip().removesuffix(history.open_thoughts.strip())
        if tags.opener not in before[-_OPENER_REACH:]:
            raise TreadleError(
                "the chat template does not open the reasoning, so that cannot be continued; "
                "use a plain prompt"
            )


def _helpful_repairs(chat: ChatTemplates, has_tools: bool) -> set[Repair]:
    """The repairs that the probes need under this template."""
    if has_tools not in chat.learnt:
        chosen: set[Repair] = set()
        for number, probe in enumerate(_probes(chat, has_tools)):
            if (found := _sufficient(probe, chosen)) is not None:
                chosen = found
            elif number == 0:  # it takes no chat at all, at least not without variables
                break
        chat.learnt[has_tools] = chosen
    return set(chat.learnt[has_tools])


def _sufficient(probe: History, chosen: set[Repair]) -> set[Repair] | None:
    """The repairs with the mildest additions under which the probe is taken whole, if any."""
    tried: list[History] = []
    for more in _additions(probe, chosen):
        if (repaired := _repaired(probe, chosen | more)) in tried:
            continue
        tried.append(repaired)
        with suppress(_MisfitError), _as_misfit():
            _check_shown(repaired)
            return chosen | more
    return None


def _additions(probe: History, chosen: set[Repair]) -> Iterator[set[Repair]]:
    yield set()
    start = _repaired(probe, chosen)
    # These also mend what other repairs leave behind.
    tidying = {repairs.merge_users, repairs.alternate, repairs.system_as_user}
    useful = [r for r in REPAIRS if r in tidying or _repaired(probe, chosen | {r}) != start]
    sets = (each for n in range(_MAX_NEW_REPAIRS) for each in combinations(useful, n + 1))
    yield from map(set, sorted(sets, key=lambda each: sum(map(REPAIRS.__getitem__, each))))


def _probes(chat: ChatTemplates, has_tools: bool) -> Iterator[History]:
    """A small history for each thing that templates refuse or drop, the simplest first."""
    system, user, assistant = ({"role": r, "content": r} for r in ("system", "user", "assistant"))
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "."}}}
    function = {"name": "find", "description": ".", "parameters": parameters | {"required": []}}
    tools = [{"type": "function", "function": function}] if has_tools else None

    def exchange(*ids: str, **more: str) -> list[Message]:
        function = {"name": "find", "arguments": {"key": "value"}}
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        results = [{"role": "tool", "tool_call_id": each, "content": "found"} for each in ids]
        return [{"role": "assistant", "content": "", "tool_calls": calls, **more}, *results]

    call, result = exchange("call00001")
    for messages in (
        [user],
        [system, user],
        [system, system, user],
        [user, assistant, user],
        [user, user],
        [user, assistant, assistant, user],
        [user, assistant, system, user],
        [system, assistant, user],
        [assistant, user],
        [system],
        [user, {**assistant, "content": ""}, user],
        [user, call, result],
        [system, user, call, result],
        [user, *exchange("call_1")],
        [user, *exchange("call00001", "call00002")],
        [user, call, result, user],
        [user, call, user, result],
        [user, assistant, call, result, call, result, assistant, user],
        [user, *exchange("call00001", content="text"), assistant, user],
        [user, *exchange("call00001", content="text", reasoning_content="hm")],
        [user, result],
    ):
        yield History.of(chat, messages, tools, {})
