"""What a tokenizer needs from the library that cuts its text into tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from treadle.errors import TreadleError

SPACE_MARK = "▁"
# SentencePiece spells a character that it has no piece for with these, byte by byte.
BYTE_PIECES = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


class Vocabulary(ABC):
    """Cuts text into tokens, and spells them. `tokenizers/` has one for each library."""

    size: int
    special_ids: frozenset[int]
    added_ids: frozenset[int]  # found in text before the rest is cut up; the special ones too
    # Whether encoding puts a space before the text, which decoding then has to drop.
    adds_space: bool

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of the text alone, with no BOS or EOS around them."""

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """The same for many texts."""
        return list(map(self.encode, texts))

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """What a token spells in mid-text. It may be only part of a character."""

    @abstractmethod
    def find(self, piece: str) -> int | None:
        """The id of the token with this name."""


@contextmanager
def refusing(cause: str, remedy: str) -> Iterator[None]:
    """Turn whatever a library raises over bad input into a refusal."""
    try:
        yield
    except (TreadleError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        raise TreadleError(f"{cause} ({error}); {remedy}") from error
