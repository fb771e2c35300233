"""A model's settings, checked as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from treadle.errors import TreadleError


@dataclass(frozen=True)
class Overrides:
    """What the user may change about a model."""

    length: int | None = None
    rope_scale: float | None = None
    rope_alpha: float | None = None
    experts_per_token: int | None = None


@dataclass(frozen=True)
class Config:
    """A model's settings, named as in a Hugging Face config.json and checked as they are read."""

    settings: Mapping[str, Any]
    overrides: Overrides = field(default_factory=Overrides)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.settings.get(name)
        return default if value is None else value

    def with_settings(self, **settings: Any) -> "Config":
        return replace(self, settings={**self.settings, **settings})

    def count(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise invalid(name, value, "a positive whole number")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise invalid(name, value, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if value not in (True, False):
            raise invalid(name, value, "true or false")
        return bool(value)

    def require(self, name: str, *implemented: Any) -> None:
        """Refuse a setting that would change the maths in a way that is not implemented."""
        if self.get(name, implemented[0]) not in implemented:
            raise TreadleError(
                f"the model sets {name} to {self.get(name)!r}, which is not supported; "
                f"use a model with {implemented[0]!r}"
            )

    @property
    def trained_length(self) -> int:
        return self.count("max_position_embeddings", 2048)

    @property
    def length(self) -> int:
        """The most tokens in a sequence."""
        return self.overrides.length or self.trained_length


def invalid(name: str, value: object, expected: str) -> TreadleError:
    """The error for a setting whose value cannot be used."""
    found = "is missing" if value is None else f"is {value!r:.60}"
    return TreadleError(f"{name} in the model's config {found}; set it to {expected}")
