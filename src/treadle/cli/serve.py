"""Serve OpenAI's and Anthropic's APIs, and a chat page. -m may be repeated."""

import argparse
import math
import os
from typing import Any

from treadle.cli.sampling_flags import add_sampling_flags, sampling_from, sampling_given
from treadle.errors import TreadleError
from treadle.load import torchrun
from treadle.options import LoadOptions, keywords_from, spellings
from treadle.util.checks import check_number, check_whole

_KEY_VARIABLE = "TREADLE_API_KEY"
_IDLE_SECONDS = 900  # where there are several models
_REQUESTS_OWN = "json_schema", "regex", "grammar", "logprobs"  # they shape a client's response


def _alias(text: str) -> tuple[str, str]:
    name, _, model = text.partition("=")
    if not (name and model):
        raise argparse.ArgumentTypeError(f"{text!r} is not like NAME=MODEL")
    return name, model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(name: str, help: str, **details: Any) -> None:
        parser.add_argument(*spellings(name), help=help, **details)

    def add_list(name: str, help: str, metavar: str, **details: Any) -> None:
        add(name, f"{help}; repeatable", action="append", default=[], metavar=metavar, **details)

    add("host", "any but loopback needs a key (default: 127.0.0.1)", default="127.0.0.1")
    add("port", "0 takes a free one (default: 8000)", type=int, default=8000)
    add("api_key", f"clients must send it (or ${_KEY_VARIABLE})", metavar="KEY")
    add_list("allow_origin", "let web pages of this origin call the server", "ORIGIN")
    add_list("allow_host", "answer to this name too, as for a container or a proxy", "HOST")
    add_list("alias", "another name for a model of -m", "NAME=MODEL", type=_alias)
    idle_help = f"unload a model that is idle so long (default: {_IDLE_SECONDS}; never for one -m)"
    add("unload_after", idle_help, type=float, metavar="SECONDS")
    queue_help = "the most sequences that run or wait (default: 256)"
    add("max_queue", queue_help, type=int, default=256, metavar="N")
    add("verbose", "also log health checks, addresses and shares of memory", action="store_true")

    add("max_tokens", "in a reply, unless the request says", type=int, metavar="N")
    switch = argparse.BooleanOptionalAction
    add("thinking", "whether models reason, unless the request says", action=switch)
    add("reasoning_effort", "such as low or high, unless the request says", metavar="LEVEL")
    add_sampling_flags(parser, "sampling, unless the request says", without=_REQUESTS_OWN)


def run(args: argparse.Namespace) -> None:
    check_whole("--port", args.port, 0, 65535)
    check_whole("--max-queue", args.max_queue, 1)
    options = LoadOptions.from_keywords(keywords_from(args))
    idle_seconds = _idle_seconds(args, options)

    from treadle.server.bodies.defaults import Defaults
    from treadle.server.guard import Access
    from treadle.server.listening import listen, serve
    from treadle.server.log import logging_to_stderr
    from treadle.server.models.catalog import Catalog  # Only this command pays for FastAPI.
    from treadle.server.models.pool import ModelPool
    from treadle.server.service import Service

    defaults = Defaults(_default_fields(args), _default_variables(args))
    key = os.environ.get(_KEY_VARIABLE) if args.api_key is None else args.api_key
    access = Access(key, args.allow_origin, args.allow_host)
    # A port that is taken is reported before the model's long load.
    with listen(args.host, args.port, key) as listener, logging_to_stderr(args.verbose):
        catalog = Catalog(args.models, args.alias, options)
        with ModelPool(catalog.models, idle_seconds) as pool:
            serve(Service(catalog, pool, defaults, args.max_queue), listener, access)


def _idle_seconds(args: argparse.Namespace, options: LoadOptions) -> float:
    seconds: float | None = args.unload_after
    if seconds is None:
        seconds = _IDLE_SECONDS if len(args.models) > 1 else math.inf
    if seconds != math.inf:
        check_number("--unload-after", seconds, 0)
    if torchrun.is_in_use(options) and (len(args.models) > 1 or seconds < math.inf):
        raise TreadleError("under torchrun a model loads once; give one -m, and no --unload-after")
    return seconds


def _default_fields(args: argparse.Namespace) -> dict[str, Any]:
    sampling_from(args)  # refuses a bad value now, and not in each request
    check_whole("--max-tokens", args.max_tokens, 1)
    return sampling_given(args) | ({"max_tokens": args.max_tokens} if args.max_tokens else {})


def _default_variables(args: argparse.Namespace) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if effort := args.reasoning_effort:
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return variables if args.thinking is None else variables | {"enable_thinking": args.thinking}
