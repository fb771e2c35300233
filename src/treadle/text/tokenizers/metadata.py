"""Type-checked access to the values of a JSON file or of a GGUF's metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from treadle.errors import TreadleError

T = TypeVar("T")


@dataclass(frozen=True)
class Metadata:
    """Values by key, from an untrusted file that errors call `source`."""

    values: Mapping[str, Any]
    source: str

    def get(self, key: str, kind: type[T]) -> T | None:
        value: T | None = self.values.get(key)
        if value is not None and type(value) is not kind:
            raise self.invalid(key, f"is not of type {kind.__name__}")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, bool)
        return default if value is None else value

    def list_of(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        """The list under `key`, or an empty one if the key is absent."""
        items = self.get(key, list)
        if items is None:
            return []
        if not set(map(type, items)) <= {kind}:
            raise self.invalid(key, f"is not a list of {kind.__name__}")
        if length is not None and len(items) != length:
            raise self.invalid(key, f"has {len(items)} entries instead of {length}")
        return items

    def token_id(self, key: str, size: int) -> int | None:
        token = self.get(key, int)
        if token is not None and not 0 <= token < size:
            raise self.invalid(key, f"is {token}, outside the vocabulary of {size} tokens")
        return token

    def invalid(self, key: str, problem: str) -> TreadleError:
        return TreadleError(f"{key} in {self.source} {problem}; download the model again")
