"""Simpler forms of a tool's JSON schema, for a template or a grammar that cannot take it whole."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from treadle.text.chat.tools.schemas import Schema, branches_of, properties_of, required_of

_NAMED = {"properties", "patternProperties", "$defs", "definitions"}  # hold schemas by name
_NESTED = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_STRUCTURE = (_NAMED | _NESTED | {"type", "required", "enum", "const", "$ref"}) - {
    "patternProperties"
}
# Lookarounds, atomic groups, back references and word boundaries, which llguidance lacks.
_BEYOND_REGULAR = re.compile(r"\(\?(?:<?[=!]|>)|(?<!\\)(?:\\\\)*\\[1-9kbB]")


def _rewritten(schema: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """A schema with the change made to it, and to each schema inside it."""
    if isinstance(schema, list):
        return [_rewritten(each, change) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = change(dict(schema))
    for key, value in result.items():
        if key in _NAMED and isinstance(value, Mapping):
            result[key] = {name: _rewritten(each, change) for name, each in value.items()}
        elif key in _NESTED:
            result[key] = _rewritten(value, change)
    return result


def checkable(parameters: Schema) -> Schema:
    """Without the patterns that no grammar can check."""

    def change(schema: dict[str, Any]) -> dict[str, Any]:
        if _BEYOND_REGULAR.search(str(schema.get("pattern"))):
            del schema["pattern"]
        return schema

    return dict(_rewritten(parameters, change))


def structure_of(parameters: Schema) -> Schema:
    """Only its names, types and listed values: the last resort for a grammar."""

    def change(schema: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in schema.items() if key in _STRUCTURE}
        if "patternProperties" in schema:
            kept.pop("additionalProperties", None)
        if not _resolves(parameters, kept.get("$ref", "#")):
            del kept["$ref"]
        return kept

    return dict(_rewritten(parameters, change))


def _resolves(root: Any, reference: object) -> bool:
    start, *steps = str(reference).split("/")
    for step in steps:
        root = root.get(step) if isinstance(root, Mapping) else None
    return start == "#" and root is not None


def described(function: Mapping[str, Any]) -> dict[str, Any]:
    """A tool with the optional keys that templates take for granted."""
    parameters = function.get("parameters") or {}
    properties = {
        name: _with_defaults(each, description="") if isinstance(each, Mapping) else each
        for name, each in properties_of(parameters).items()
    }
    parameters = _with_defaults(parameters, type="object", required=[]) | {"properties": properties}
    return _with_defaults(function, description="") | {"parameters": parameters}


def _with_defaults(given: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    return {**given, **{key: value for key, value in defaults.items() if given.get(key) is None}}


def flattened(function: Mapping[str, Any]) -> dict[str, Any]:
    """A tool whose parameters each have one plain type. Their descriptions hold all the rest."""
    parameters = function.get("parameters") or {}

    def plain(name: str, schema: Any) -> dict[str, Any]:
        kinds = (branch.get("type") for branch in branches_of(parameters, name))
        kind = next((each for each in kinds if isinstance(each, str) and each != "null"), "string")
        described = _with_rest(schema if isinstance(schema, Mapping) else {}, {"type": kind})
        return {"type": kind, "description": described}

    flat = {
        "type": "object",
        "properties": {name: plain(name, each) for name, each in properties_of(parameters).items()},
        "required": sorted(required_of(parameters)),
    }
    rest = {key: value for key, value in parameters.items() if key not in flat}
    description = _with_rest({**rest, "description": function.get("description")}, {})
    return {**function, "description": description, "parameters": flat}


def _with_rest(schema: Schema, said: Schema) -> str:
    """A schema's description, and then whatever else it has that is not said already."""
    rest = {k: v for k, v in schema.items() if k != "description" and (k, v) not in said.items()}
    text = f"Schema: {json.dumps(rest, ensure_ascii=False)}" if rest else ""
    return f"{schema.get('description') or ''} {text}".strip()
