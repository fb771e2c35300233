"""Limits on the rules in a tokenizer.json, which the `tokenizers` library runs in this process."""

import json
import re
from collections.abc import Iterator
from typing import Any

import tokenizers

_MAX_REGEX_CHARACTERS = 20_000  # in all; each can take 3 kB to compile
_MAX_GROWTH = 1000  # times that the rules may lengthen a text; published ones stay under 10
_REGEX = re.compile(r'"Regex"\s*:\s*"((?:[^"\\]|\\.)*+)"')
_ESCAPED_LETTER = re.compile(r"\\u00[4-7]")


def checked_pipeline(text: str) -> tokenizers.Tokenizer:
    """The tokenizer that this JSON describes, unless it could exhaust the memory."""
    spelled_out = json.dumps(json.loads(text)) if _ESCAPED_LETTER.search(text) else text
    if sum(map(len, _REGEX.findall(spelled_out))) > _MAX_REGEX_CHARACTERS:
        raise ValueError(f"its regular expressions have over {_MAX_REGEX_CHARACTERS} characters")
    pipeline = tokenizers.Tokenizer.from_str(text)
    growth = 1
    for part in filter(None, (pipeline.normalizer, pipeline.pre_tokenizer, pipeline.decoder)):
        for rule in _rules(json.loads(part.__getstate__())):
            if (growth := growth * _growth(rule)) > _MAX_GROWTH:
                raise ValueError(f"its rules could make a text over {_MAX_GROWTH} times as long")
    return pipeline


def _rules(rule: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield rule
    for key in "normalizers", "pretokenizers", "decoders":
        for inner in rule.get(key, ()):
            yield from _rules(inner)


def _growth(rule: dict[str, Any]) -> int:
    """How many characters it may make of one."""
    if rule["type"] == "Replace":
        is_literal = bool(rule["pattern"].get("String"))  # or it may match between all characters
        return max(1, len(rule["content"]) + (not is_literal))
    return 2 if rule["type"] == "ByteLevel" else 1
