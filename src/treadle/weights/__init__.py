"""The kinds of matrix. Every file format is read into one of them without loss."""

from treadle.weights.dense import Dense, FloatCoding
from treadle.weights.grouped import GroupCoding, Grouped
from treadle.weights.stored import Coding, Matrix, StoredMatrix, Weights, stack
from treadle.weights.wrapped import Wrapped

__all__ = [
    "Coding",
    "Dense",
    "FloatCoding",
    "GroupCoding",
    "Grouped",
    "Matrix",
    "StoredMatrix",
    "Weights",
    "Wrapped",
    "stack",
]
