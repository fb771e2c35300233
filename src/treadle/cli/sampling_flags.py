"""A flag for each field of `Sampling`."""

import argparse
from dataclasses import fields
from typing import Any

from treadle.engine.sampling.params import Sampling
from treadle.errors import TreadleError
from treadle.options import spellings
from treadle.util.files import as_path, read_text


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")

    def value(name: str, kind: Any, metavar: str, meaning: str, action: str = "store") -> None:
        if default := getattr(Sampling, name):
            meaning += f" (default: {default})"
        group.add_argument(
            *spellings(name), type=kind, metavar=metavar, help=meaning, action=action
        )

    def switch(name: str, meaning: str) -> None:
        group.add_argument(*spellings(name), action="store_true", help=meaning)

    value("temperature", float, "T", "0 is greedy (default: the model's)")
    value("top_k", int, "K", "keep the K likeliest tokens")
    value("top_p", float, "P", "keep the likeliest that add up to P")
    value("min_p", float, "P", "keep those above P times the likeliest")
    value("typical_p", float, "P", "keep the most typical that add up to P")
    value("xtc_probability", float, "P", "how often to drop the top choices but the last")
    value("xtc_threshold", float, "P", "how likely a top choice is")
    switch("temperature_last", "apply the temperature after those filters, as rwkv.cpp does")
    value("repetition_penalty", float, "X", "scale the logits of tokens seen before; 1 is off")
    value("presence_penalty", float, "X", "subtract this from each token in the reply")
    value("frequency_penalty", float, "X", "subtract this for each time that it is there")
    value("dry_multiplier", float, "X", "subtract this from a token that extends a repeat")
    value("dry_base", float, "X", "times this for each further token of the repeat")
    value("dry_allowed_length", int, "N", "the longest repeat that is free")
    value("dry_sequence_breakers", str, "TEXT", "no repeat spans this; repeatable", "append")
    value("logit_bias", _bias, "ID=X", "add X to a token's logit; repeatable", "append")
    value("seed", int, "S", "the same seed gives the same text")
    value("stop", str, "TEXT", "end here; repeatable", "append")
    switch("ignore_eos", "go on past the model's end tokens")
    value("min_tokens", int, "N", "allow no end token before this many")
    value("banned_strings", str, "TEXT", "never write this; repeatable", "append")
    switch("token_healing", "let the reply complete the prompt's last token")
    value("json_schema", _text_or_file, "JSON", "answer to this schema, or that in @FILE")
    value("regex", str, "PATTERN", "answer with a match of this")
    value("grammar", _text_or_file, "TEXT", "answer in this Lark or GBNF grammar, or that in @FILE")
    value("logprobs", int, "N", "add log-probabilities to --json, with N alternatives")


def sampling_from(args: argparse.Namespace) -> Sampling:
    settings = {field.name: getattr(args, field.name) for field in fields(Sampling)}
    settings["logit_bias"] = args.logit_bias and dict(args.logit_bias)
    return Sampling(**settings)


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
