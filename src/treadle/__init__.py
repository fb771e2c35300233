"""treadle runs quantized language models on your own machine."""

from treadle.engine.job import Piece, Result
from treadle.engine.sampling import Sampling
from treadle.errors import TreadleError
from treadle.formats import read_matrix
from treadle.llm import LLM
from treadle.options import add_args
from treadle.session import Session

__all__ = [
    "LLM",
    "Piece",
    "Result",
    "Sampling",
    "Session",
    "TreadleError",
    "add_args",
    "read_matrix",
]
