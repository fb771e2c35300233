"""Patterns: the text that a format writes around names and values, with placeholders in it."""

import re
from functools import lru_cache

NAME = "⟨name⟩"  # of a function or a parameter
ID, INDEX = "⟨id⟩", "⟨index⟩"  # of a call; a model makes them up, and they are passed over
KIND = "⟨kind⟩"  # a word for a value's type
PLACEHOLDERS = (NAME, ID, INDEX, KIND)

MINIMAX_TOKEN = "]<]minimax[>["  # MiniMax-M3 writes it before each of its tags
# A tag, or the start of one that has attributes.
_TAG = rf"(?:{re.escape(MINIMAX_TOKEN)})?<[^<>\s=⟨]*>?|\[/?[A-Z_ ]+\]|◁/?\w+▷"
_ATOM = re.compile(rf"⟨\w+⟩|{_TAG}|\w+|([`>#$%@*~=-])\1*|.", re.DOTALL)
_PUNCTUATION = frozenset(["```", *"[]{}(),;"])


def split(pattern: str) -> list[str]:
    """Its tags, words, placeholders and other characters, which join to the pattern again."""
    return [match[0] for match in _ATOM.finditer(pattern)]


@lru_cache(maxsize=1024)
def atoms_of(pattern: str) -> tuple[str, ...]:
    """The same without the whitespace, in which models differ from their templates."""
    return tuple(atom for atom in split(pattern) if not atom.isspace())


@lru_cache(maxsize=1024)
def pieces_of(pattern: str) -> tuple[str, ...]:
    """The parts that a model may leave out: brackets, and tags with any words that follow them."""
    pieces = [""]
    for atom in split(pattern):
        if is_tag(atom) or atom in _PUNCTUATION or pieces[-1] in _PUNCTUATION:
            pieces.append("")
        pieces[-1] += atom
    return tuple(filter(None, map(str.strip, pieces)))


def before_placeholder(pattern: str) -> str:
    """The start of a pattern that is always spelled alike."""
    return pattern.partition("⟨")[0]


def is_tag(text: str) -> bool:
    """Whether an atom is a tag, or a piece starts with one."""
    return text != "<" and bool(re.match(_TAG, text))


def tags_in(text: str) -> frozenset[str]:
    return frozenset(filter(is_tag, split(text)))
