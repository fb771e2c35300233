"""Quantize a model to any bit rate or size."""

import argparse
import json
import re
from dataclasses import fields

from treadle.measure.facts import print_facts
from treadle.options import LoadOptions, keywords_from, spellings
from treadle.util.files import as_path

_SIZE = re.compile(r"(?P<number>\d{1,15}(\.\d*)?) ?((?P<prefix>[KMGT])(?P<binary>I)?)?B?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=as_path, required=True, metavar="FOLDER", help="a new folder")
    add("--bits", type=float, metavar="B", help="mean bits a weight in the layers, from 2 to 8")
    add("--size", type=_size, help="instead, the most for the whole folder, as in 12GB")
    add(
        *spellings("head_bits"),
        type=int,
        metavar="N",
        help="for the head and the embedding (default: by its sensitivity, from 4 to 8)",
    )
    add("--format", help="grouped, which is fastest, or exl3, which loses least (default: grouped)")
    add(
        "--calibration",
        type=as_path,
        metavar="FILE",
        help="UTF-8 text to measure the model on (default: it writes its own)",
    )
    add("--windows", type=int, metavar="N", help="of 512 tokens, to measure on (default: 32)")
    add(
        "--measurement",
        type=as_path,
        metavar="FOLDER",
        help="keep the measurement here, and use one that is there for another rate or format",
    )


def run(args: argparse.Namespace) -> None:
    from treadle.quantize.converting import Recipe, convert

    given = {field.name: getattr(args, field.name) for field in fields(Recipe)}
    recipe = Recipe(**{name: value for name, value in given.items() if value is not None})
    facts = convert(args.model, args.output, recipe, LoadOptions.from_keywords(keywords_from(args)))
    if args.json:
        print(json.dumps(facts))
    else:
        print_facts(facts)


def _size(text: str) -> int:
    """The bytes in a size such as 12GB or 7.5GiB."""
    if not (size := _SIZE.fullmatch(text.strip().upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 12GB, 7.5GiB or 900MB")
    power = " KMGT".index(size["prefix"] or " ")
    return int(float(size["number"]) * (1024 if size["binary"] else 1000) ** power)
