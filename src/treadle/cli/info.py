"""Show the processor and the kernels chosen for it; with -m, what a model needs."""

import argparse
import json

from treadle.load.plan import LoadPlan
from treadle.measure.facts import machine_facts, model_facts, placement_facts, print_facts
from treadle.options import LoadOptions, keywords_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: the load flags are all that it takes."""


def run(args: argparse.Namespace) -> None:
    options = LoadOptions.from_keywords(keywords_from(args))
    facts = machine_facts(options)
    if args.model is not None:
        plan = LoadPlan(args.model, options)
        facts |= {"model": args.model, **model_facts(plan), **placement_facts(plan)}
    if args.json:
        return print(json.dumps(facts))
    devices = facts.pop("devices", [])
    print_facts(facts)
    for device in devices:
        print()
        print_facts(device)
