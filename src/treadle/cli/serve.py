"""Serve an OpenAI-compatible API and a chat page."""

import argparse
import os
import re
from pathlib import Path

from treadle.errors import TreadleError
from treadle.llm import LLM
from treadle.options import spellings
from treadle.util.checks import check_whole

_KEY_VARIABLE = "TREADLE_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs a key (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    add(*spellings("api_key"), metavar="KEY", help=f"clients must send it (or ${_KEY_VARIABLE})")
    queue_help = "the most sequences that run or wait (default: 256)"
    add(*spellings("max_queue"), type=int, default=256, metavar="N", help=queue_help)


def run(args: argparse.Namespace) -> None:
    check_whole("--port", args.port, 0, 65535)
    check_whole("--max-queue", args.max_queue, 1)
    key = os.environ.get(_KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise TreadleError("the API key is empty or does not fit a header; use ASCII, no spaces")

    from treadle.server.app import listen, serve  # Only this command pays for FastAPI.
    from treadle.server.service import Service

    # A port that is taken is reported before the model's long load.
    with listen(args.host, args.port, key) as listener, LLM.from_args(args) as llm:
        path = Path(args.model)
        name = (path.name or path.resolve().name) if path.exists() else args.model
        llm.warmup()
        serve(Service(llm, name, args.max_queue), listener, key)
