"""The `treadle` program: parses the command line, and turns every refusal into one line.

Each command is the module of its name in this package. It has `add_arguments` and `run`, and its
docstring is its help.
"""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import NoReturn

from treadle.errors import TreadleError

_COMMANDS = "generate", "chat", "serve", "bench", "convert", "eval", "info"
_TAKE_SEVERAL_MODELS = "serve", "eval"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"treadle: {message}; see `{self.prog} --help`\n")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The parsed arguments, whose `run` is the command. Only that command is imported.

    `models` has each -m, and `model` the first.
    """
    from treadle.options import add_args

    is_known = bool(arguments) and arguments[0] in _COMMANDS
    parser = _Parser(prog="treadle", description="Run language models on this machine.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in arguments[:1] if is_known else _COMMANDS:
        module = import_module(f"treadle.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
        if name not in ("chat", "serve"):
            command.add_argument("--json", action="store_true", help="print the results as JSON")
        add_args(command, model_action="append")
    if not is_known:
        parser.parse_args(arguments)
    # Prompts may stand between flags, which argparse allows only to a parser with no commands.
    # But then it may drop a `--`, and take the prompts after that for flags.
    command, rest = commands.choices[arguments[0]], arguments[1:]
    args = command.parse_args(rest) if "--" in rest else command.parse_intermixed_args(rest)
    args.models = args.model or []
    args.model = args.models[0] if args.models else None
    if len(args.models) > 1 and arguments[0] not in _TAKE_SEVERAL_MODELS:
        command.error(f"-m is given {len(args.models)} times, but {arguments[0]} takes one model")
    return args


def _run(arguments: Sequence[str]) -> None:
    from treadle.options import LoadOptions, keywords_from
    from treadle.runtime import follow_if_asked
    from treadle.util.machine import limit_blas

    args = parse(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows would write files and pipes in a code page. A terminal may lack a character.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    options = LoadOptions.from_keywords(keywords_from(args))
    follow_if_asked(args.model, options)
    uses_blas = options.device == "reference"  # the other back ends have their own matmuls
    with limit_blas(options.threads) if uses_blas and options.threads else nullcontext():
        args.run(args)
    print(end="", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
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


def run_process() -> int:
    """`main`, for a process that does nothing else."""
    # Starting makes many objects that last, which the collector would go through again and again.
    # That is a tenth of a short run, and generating leaves no cycles as it goes.
    if sys.argv[1:2] == ["generate"]:
        gc.disable()
    status = main()
    gc.freeze()  # or it would go through them on the way out
    return status


def _refuse(message: str) -> int:
    print(f"treadle: {message}", file=sys.stderr)
    return 1
