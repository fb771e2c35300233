"""What the parameters of a tool may hold, for notations that do not spell JSON."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

Schema = Mapping[str, Any]
Tools = Mapping[str, Schema]  # the parameters of each, by its name

JSON_TYPES: Mapping[type, list[str]] = {
    type(None): ["null"],
    bool: ["boolean"],
    int: ["integer", "number"],
    float: ["number"],
    str: ["string"],
    list: ["array"],
    dict: ["object"],
}

# Given free whitespace, a model that is at a loss writes it without end.
JSON_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_BRANCHES = 256  # which also ends a cycle of references
_DEFINITIONS = ("$defs", "definitions")


def parameters_of(tool: Mapping[str, Any]) -> Schema:
    """A tool's schema, closed by default so that a forced call cannot invent arguments."""
    schema = tool.get("parameters") or {"properties": {}}
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return {"type": "object", **closed, **schema}


def properties_of(parameters: Schema) -> Schema:
    return _as_schema(parameters.get("properties"))


def branches_of(parameters: Schema, name: str) -> list[Schema]:
    """The alternatives for one parameter. Each has at most one type, and can stand alone."""
    return _branches(properties_of(parameters).get(name), parameters)


def branches_within(branches: list[Schema], name: str | None) -> list[Schema]:
    """The alternatives for a value's property of this name, or with None for its items."""
    for branch in branches:
        if inner := branch.get("items") if name is None else properties_of(branch).get(name):
            return _branches(inner, branch)
    return [{}]


def _branches(whole: object, parent: Schema) -> list[Schema]:
    definitions = {key: parent[key] for key in _DEFINITIONS if key in parent}
    waiting = [whole]
    branches: list[Schema] = []
    for _ in range(_MAX_BRANCHES):
        if not waiting:
            return branches
        if len(waiting) >= _MAX_BRANCHES:
            break
        schema = _as_schema(waiting.pop(0))
        if alternatives := list(islice(_alternatives(schema, definitions), _MAX_BRANCHES)):
            waiting += alternatives
        else:
            branches.append({**schema, **definitions})
    return [{}]


def is_text(branch: Schema) -> bool:
    values = values_of(branch)
    return all(isinstance(v, str) for v in values) if values else branch.get("type") == "string"


def allows_text(branch: Schema) -> bool:
    return is_text(branch) or "type" not in branch


def values_of(branch: Schema) -> list[Any]:
    """All that it allows, if it lists them."""
    return [branch["const"]] if "const" in branch else _as_list(branch.get("enum"))


def required_of(parameters: Schema) -> set[str]:
    return {name for name in _as_list(parameters.get("required")) if isinstance(name, str)}


def _alternatives(schema: Schema, definitions: Schema) -> Iterator[Any]:
    group, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
    if name in (defined := _as_schema(definitions.get(group))):
        yield defined[name]
    elif listed := _as_list(schema.get("anyOf") or schema.get("oneOf")):
        yield from listed
    elif len(parts := _as_list(schema.get("allOf"))) == 1:  # as pydantic wraps a reference
        yield from parts
    elif len(values := values_of(schema)) > 1 and not is_text(schema):
        yield from ({"const": value} for value in values)
    elif not values:
        yield from ({**schema, "type": kind} for kind in _as_list(schema.get("type")))


def _as_schema(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
