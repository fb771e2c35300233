"""A flag for each field of `Sampling`."""

import argparse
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
    "bias": {"action": "append", "type": _bias, "metavar": "ID=X"},
    "text": {"metavar": "TEXT"},
    "grammar": {"type": _text_or_file, "metavar": "TEXT|@FILE"},
    "schema": {"type": _text_or_file, "metavar": "JSON|@FILE"},
}


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for field in fields(Sampling):
        argument, meaning = _ARGUMENTS[field.metadata["kind"]], field.metadata["help"]
        if argument.get("action") == "append":
            meaning += "; repeatable"
        if field.default:
            meaning += f" (default: {field.default})"
        group.add_argument(*spellings(field.name), help=meaning, **argument)


def sampling_from(args: argparse.Namespace) -> Sampling:
    settings = {field.name: getattr(args, field.name) for field in fields(Sampling)}
    settings["logit_bias"] = args.logit_bias and dict(args.logit_bias)
    return Sampling(**settings)
