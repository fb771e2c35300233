"""A flag for each field of `Sampling`."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from treadle.engine.sampling.params import Sampling, ValueKind
from treadle.errors import TreadleError
from treadle.options import spellings
from treadle.util.files import as_path, read_text


def _bias(text: str) -> tuple[int, float]:
    token, _, amount = text.partition("=")
    try:
        return int(token), float(amount)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not like 42=-1.5") from None


def _text_or_file(text: str) -> str:
    try:
        return read_text(as_path(text[1:])) if text.startswith("@") else text
    except TreadleError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


_ARGUMENTS: dict[ValueKind, dict[str, Any]] = {
    "number": {"type": float, "metavar": "X"},
    "whole": {"type": int, "metavar": "N"},
    "switch": {"action": "store_true"},
    "strings": {"action": "append", "metavar": "TEXT"},
    "ids": {"action": "append", "type": int, "metavar": "ID"},
    "bias": {"action": "append", "type": _bias, "metavar": "ID=X"},
    "text": {"metavar": "TEXT"},
    "grammar": {"type": _text_or_file, "metavar": "TEXT|@FILE"},
    "schema": {"type": _text_or_file, "metavar": "JSON|@FILE"},
}


def add_sampling_flags(
    parser: argparse.ArgumentParser, title: str = "sampling", without: Collection[str] = ()
) -> None:
    group = parser.add_argument_group(title)
    for field in (each for each in fields(Sampling) if each.name not in without):
        argument, meaning = _ARGUMENTS[field.metadata["kind"]], field.metadata["help"]
        if argument.get("action") == "append":
            meaning += "; repeatable"
        if field.default:
            meaning += f" (default: {field.default})"
        group.add_argument(*spellings(field.name), help=meaning, default=None, **argument)


def sampling_given(args: argparse.Namespace) -> dict[str, Any]:
    """The fields whose flags were given."""
    values = {field.name: getattr(args, field.name, None) for field in fields(Sampling)}
    values["logit_bias"] = args.logit_bias and dict(args.logit_bias)
    return {name: value for name, value in values.items() if value is not None}


def sampling_from(args: argparse.Namespace) -> Sampling:
    return Sampling(**sampling_given(args))
