"""Parses the command line, and turns every refusal into one line."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from treadle.cli import bench, generate, info
from treadle.errors import TreadleError
from treadle.options import add_args

_COMMANDS = {"generate": generate, "bench": bench, "info": info}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"treadle: {message}; see `{self.prog} --help`\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="treadle", description="Run language models on this machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the results as JSON")
        add_args(command)
    # Prompts may stand between flags, which argparse allows only to a parser with no commands.
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] not in _COMMANDS:
        parser.parse_args(arguments)
    args = commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    try:
        _COMMANDS[arguments[0]].run(args)
        sys.stdout.flush()
    except TreadleError as error:
        print(f"treadle: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("treadle: out of memory; free some, or use a smaller model", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has seen enough; keep Python from flushing again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
