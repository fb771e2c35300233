"""The request fields of vLLM, llama.cpp, TabbyAPI and Ollama.

Each that changes the result is either translated into ours here, or refused by name. Those that
differ only in name are aliases in the bodies.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import AliasChoices, model_validator

from treadle.server.bodies.base import Body
from treadle.server.errors import ApiError, unsupported

Fields = dict[str, Any]


def _is_empty(value: Any) -> bool:
    return not value


def _among(*values: Any) -> Callable[[Any], bool]:
    return lambda value: value in values


def _at_most(limit: float) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, int | float) and value <= limit


_FILTER = "use temperature, top_k, top_p, min_p or typical_p"
_OMIT = "leave it out"
# Fields that a body refuses unless it has them: what turns them off, and the remedy.
_UNSUPPORTED: list[tuple[str, Callable[[Any], bool], str]] = [
    ("mirostat mirostat_mode dynatemp_range smoothing_factor skew top_a", _is_empty, _FILTER),
    ("tfs tfs_z", _among(1), _FILTER),
    ("top_n_sigma", _at_most(0), _FILTER),
    ("adaptive_target", lambda value: value == 1 or _at_most(0)(value), _FILTER),
    ("min_keep", _at_most(1), _OMIT),
    ("cfg_scale guidance_scale", _among(1), _OMIT),
    ("repetition_decay", _is_empty, "use penalty_range"),
    ("repetition_detection loop_detect_window", _is_empty, "use dry_multiplier"),
    ("use_beam_search", _is_empty, "use n, with logprobs"),
    ("best_of", _at_most(1), "use n, with logprobs"),
    ("n_probs post_sampling_probs logprob_token_ids", _is_empty, "use logprobs"),
    ("prompt_logprobs", _among(None), "use /v1/completions with echo and logprobs"),
    ("return_token_ids return_tokens return_tokens_as_token_ids", _is_empty, "use /tokenize"),
    ("return_prompt_text", _is_empty, "use /tokenize and /detokenize"),
    ("skip_special_tokens include_reasoning", _among(True), _OMIT),
    ("reasoning_format", _among("auto", "deepseek"), "read reasoning_content"),
    ("reasoning_budget_message reasoning_budget_start_tag", _is_empty, _OMIT),
    ("reasoning_budget_end_tag reasoning_budget_end_tags", _is_empty, _OMIT),
    ("reasoning_override reasoning_overrides", _is_empty, _OMIT),
    ("grammar_lazy grammar_triggers preserved_tokens structural_tag", _is_empty, "use tools"),
    ("guided_whitespace_pattern whitespace_pattern", _is_empty, _OMIT),
    ("disable_any_whitespace disable_additional_properties", _is_empty, _OMIT),
    ("truncate_prompt_tokens", _among(-1), "shorten the prompt"),
    ("chat_template prompt_template template", _is_empty, "serve with --chat-template"),
    ("system context", _is_empty, "use the messages of a chat"),
    ("images", _is_empty, "send parts of the type image_url in a chat's messages"),
    ("audio prompt_embeds", _is_empty, "send text and images"),
    ("functions web_search_options", _is_empty, "use tools and tool_calls"),
    ("function_call", _among("auto", "none"), "use tools and tool_choice"),
    ("lora", _is_empty, "name the adapter in model"),
    ("echo suffix add_special_tokens", _is_empty, "use /v1/completions"),
    ("n_indent t_max_predict_ms", _at_most(0), "use /infill"),
    ("response_fields", _is_empty, "use /infill"),
    ("with_pieces return_token_strs", _is_empty, "use /detokenize"),
    ("parse_special encode_special_tokens", _among(True), _OMIT),
    ("cache_salt", _is_empty, "serve with --prefix-cache 0"),
    ("moderation watermarking logits_processors vllm_xargs", _is_empty, _OMIT),
]
_REFUSALS = {name: (off, remedy) for names, off, remedy in _UNSUPPORTED for name in names.split()}

# Each field that constrains the answer, with the kind of its value.
_CONSTRAINTS = {
    "json_schema": "json_schema",
    "guided_json": "json_schema",
    "format": "json_schema",
    "regex": "regex",
    "regex_pattern": "regex",
    "guided_regex": "regex",
    "grammar": "grammar",
    "grammar_string": "grammar",
    "guided_grammar": "grammar",
    "guided_choice": "choice",
}
# Lua and PHP cannot tell an empty object from an empty list.
_OBJECTS = "options structured_outputs reasoning thinking response_format stream_options"
_OBJECTS += " chat_template_kwargs template_vars"


class DialectBody(Body):
    """A body that also understands the fields of other servers."""

    @model_validator(mode="before")
    @classmethod
    def _translated(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = _present(data)
        fields |= _object(fields, "options")  # Ollama's sampling parameters
        _unpack_structured_outputs(fields)
        _refuse_unsupported(fields, _names_in(cls))
        for translate in _constraint, _thinking, _prefill, _token_lists:
            translate(fields)
        return fields


@cache
def _names_in(kind: type[Body]) -> set[Any]:
    aliases = (field.validation_alias for field in kind.model_fields.values())
    choices = (each.choices for each in aliases if isinstance(each, AliasChoices))
    return {*kind.model_fields, *(name for each in choices for name in each)}


def _present(fields: Fields) -> Fields:
    return {
        name: value
        for name, value in fields.items()
        if value is not None and not (value == [] and name in _OBJECTS.split())
    }


def _object(fields: Fields, name: str) -> Fields:
    """Take out a field that holds others."""
    if not isinstance(value := fields.pop(name, {}), dict):
        raise ApiError(400, f"{name} is {value!r:.60}; send an object", param=name)
    return _present(value)


def _refuse_unsupported(fields: Fields, known: set[str]) -> None:
    for name in sorted(fields.keys() & _REFUSALS.keys() - known):
        is_off, remedy = _REFUSALS[name]
        if not is_off(fields[name]):
            raise unsupported(name, remedy)
    for low, high in ("min_temp", "max_temp"), ("dynatemp_low", "dynatemp_high"):
        if fields.get(low, 1) != fields.get(high, 1):
            raise unsupported(high if high in fields else low, _FILTER)


def _unpack_structured_outputs(fields: Fields) -> None:
    """vLLM's present form, as its earlier one."""
    for name, value in _object(fields, "structured_outputs").items():
        if name == "json_object" and value:
            name, value = "json", {"type": "object"}
        if (guided := f"guided_{name}") in _CONSTRAINTS:
            fields[guided] = value
        elif name in _REFUSALS and value:
            raise unsupported(f"structured_outputs.{name}", _OMIT)


def _constraint(fields: Fields) -> None:
    """TabbyAPI's clients send empty ones for those that are off."""
    given = {name: _as_constraint(name, fields[name]) for name in _CONSTRAINTS if fields.get(name)}
    for name, kind in _CONSTRAINTS.items():
        if name == kind and name in fields:
            fields[name] = {} if name == "json_schema" else ""
    if not given:
        return
    (name, (kind, value)), *others = given.items()
    if other := next((other for other, each in others if each != (kind, value)), None):
        raise ApiError(400, f"{name} and {other} are set together; keep one of them", param=other)
    fields[kind] = value


def _as_constraint(name: str, value: Any) -> tuple[str, Any]:
    """Our field for it, and its value there."""
    kind = _CONSTRAINTS[name]
    if kind == "choice":
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            raise ApiError(400, f"{name} cannot be read; send a list of strings", param=name)
        return "grammar", "start: " + " | ".join(json.dumps(v, ensure_ascii=False) for v in value)
    if kind == "json_schema" and isinstance(value, str):
        try:
            value = {"type": "object"} if value == "json" else json.loads(value)
        except (ValueError, RecursionError):
            raise ApiError(400, f"{name} is not JSON; send a schema", param=name) from None
    return kind, value


def _thinking(fields: Fields) -> None:
    """Ollama's `think`, DeepSeek's `thinking`, and the `reasoning` of OpenRouter and TabbyAPI."""
    for name in "think", "thinking":
        if isinstance(fields.get(name), bool):
            fields.setdefault("enable_thinking", fields.pop(name))
    thinking, reasoning = _object(fields, "thinking"), _object(fields, "reasoning")
    if reasoning.get("exclude"):
        raise unsupported("reasoning.exclude", _OMIT)
    is_on = thinking["type"] != "disabled" if "type" in thinking else reasoning.get("enabled")
    theirs = {
        "enable_thinking": is_on,
        "reasoning_effort": fields.get("think", reasoning.get("effort")),
        "reasoning_budget": thinking.get("budget_tokens", reasoning.get("max_tokens")),
    }
    for name, value in _present(theirs).items():
        fields.setdefault(name, value)


def _prefill(fields: Fields) -> None:
    """TabbyAPI's `response_prefix`, Mistral's `prefix`, and llama.cpp's field to continue."""
    if fields.get("continue_final_message") in ("content", "reasoning_content"):
        fields["continue_final_message"] = True
    match fields:
        case {"response_prefix": prefix, "continue_final_message": True} if prefix:
            raise unsupported("response_prefix", "add it to the message that is continued")
        case {"response_prefix": prefix, "messages": [*messages]} if prefix:
            fields["messages"] = [*messages, {"role": "assistant", "content": prefix}]
            fields |= {"continue_final_message": True, "add_generation_prompt": False}
        case {"messages": [*_, {"role": "assistant", "prefix": True}]}:
            fields["continue_final_message"] = True


def _token_lists(fields: Fields) -> None:
    """llama.cpp's `logit_bias` of pairs, and TabbyAPI's token ids among the stop strings."""
    if isinstance(pairs := fields.get("logit_bias"), list):
        try:
            fields["logit_bias"] = dict(pairs)
        except (TypeError, ValueError):
            message = "logit_bias cannot be read; send an object, or pairs of an id and a number"
            raise ApiError(400, message, param="logit_bias") from None
    if isinstance(stops := fields.get("stop"), list) and int in map(type, stops):
        fields["stop"] = [each for each in stops if type(each) is not int]
        if isinstance(others := fields.get("stop_token_ids", []), list):
            fields["stop_token_ids"] = others + [each for each in stops if type(each) is int]
