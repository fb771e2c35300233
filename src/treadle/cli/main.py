"""Parses the command line, and turns every refusal into one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from treadle.errors import TreadleError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"treadle: {message}; see `{self.prog} --help`\n")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The result's `run` is the command, which takes it."""
    from treadle.cli import bench, chat, convert, evaluate, generate, info, serve
    from treadle.options import add_args

    modules = {
        "generate": generate,
        "chat": chat,
        "serve": serve,
        "bench": bench,
        "convert": convert,
        "eval": evaluate,
        "info": info,
    }
    parser = _Parser(prog="treadle", description="Run language models on this machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
        if module not in (chat, serve):
            command.add_argument("--json", action="store_true", help="print the results as JSON")
        add_args(command)
    if not arguments or arguments[0] not in modules:
        parser.parse_args(arguments)
    # Prompts may stand between flags, which argparse allows only to a parser with no commands.
    return commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])


def _run(arguments: Sequence[str]) -> None:
    from treadle.loading import follow_if_asked
    from treadle.options import LoadOptions, keywords_from

    args = parse(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows would write files and pipes in a code page. A terminal may lack a character.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    follow_if_asked(args.model, LoadOptions.from_keywords(keywords_from(args)))
    args.run(args)
    print(end="", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except TreadleError as error:
        return _refuse(str(error))
    except MemoryError:
        return _refuse("out of memory; free some, or use a smaller model")
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try to flush again
        # A reader that has seen enough needs no message.
        return 141 if isinstance(error, BrokenPipeError) else _refuse(str(error))
    return 0


def _refuse(message: str) -> int:
    print(f"treadle: {message}", file=sys.stderr)
    return 1
