"""treadle runs quantized language models on your own machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.engine.chat import ChatPiece as ChatPiece
    from treadle.engine.chat import ChatResult as ChatResult
    from treadle.engine.generation import Piece as Piece
    from treadle.engine.job import Result as Result
    from treadle.engine.sampling.logprobs import Logprobs as Logprobs
    from treadle.engine.sampling.params import Sampling as Sampling
    from treadle.errors import TreadleError as TreadleError
    from treadle.formats import read_matrix as read_matrix
    from treadle.llm import LLM as LLM
    from treadle.options import add_args as add_args
    from treadle.request import Request as Request
    from treadle.session import Session as Session

# Imported on first use, so that the command is ready for Ctrl-C, and compilers start sooner.
_HOMES = {
    "ChatPiece": "engine.chat",
    "ChatResult": "engine.chat",
    "LLM": "llm",
    "Logprobs": "engine.sampling.logprobs",
    "Piece": "engine.generation",
    "Request": "request",
    "Result": "engine.job",
    "Sampling": "engine.sampling.params",
    "Session": "session",
    "TreadleError": "errors",
    "add_args": "options",
    "read_matrix": "formats",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    return getattr(import_module(f"treadle.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
