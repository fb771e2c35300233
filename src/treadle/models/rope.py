"""RoPE, the rotary position embedding, and its variants for longer sequences.

`_VARIANTS`, at the end, is the table of them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.graph.ops import Rope
from treadle.models.config import Config, invalid

Frequencies = NDArray[np.float64]

NO_ROPE = Rope(np.zeros(0))


def settings_for(config: Config, layer_type: str) -> Config:
    """The config for one type of layer, as sliding layers may have RoPE settings of their own."""
    sections = config.get("rope_parameters")
    if isinstance(sections, dict) and layer_type in sections:
        return config.with_settings(rope_parameters=sections[layer_type], rope_scaling=None)
    if layer_type == "sliding_attention" and (theta := config.get("rope_local_base_freq")):
        return config.with_settings(rope_parameters={"rope_theta": theta}, rope_scaling=None)
    return config


def with_usual_length(config: Config) -> Config:
    """The config with its default length, which under LongRoPE is the original one.

    LongRoPE gives other results for sequences past that, so those have to be asked for.
    """
    for section in map(config.get, ("rope_parameters", "rope_scaling")):
        if isinstance(section, dict) and "long_factor" in section and not config.overrides.length:
            original = _parameters(config).count("original_max_position_embeddings")
            return replace(config, overrides=replace(config.overrides, length=original))
    return config


def rope_from(config: Config, size: int, partial_rotary: bool = False) -> Rope:
    """A model's RoPE for heads of this size. Partial rotary covers only their first features."""
    rope = _parameters(config)
    kind = rope.get("rope_type", rope.get("type", "default"))
    share = rope.number("partial_rotary_factor", 1)
    if partial_rotary:
        whole, size = size, config.count("rotary_dim", max(1, int(size * share)))
        if size > whole:
            raise invalid("the rotary dimension", size, f"{whole} or less")
    elif kind != "proportional":
        rope.require("partial_rotary_factor", 1)
    config.require("rotary_dim", size)
    if size % 2 or size < 4:
        raise invalid("the rotary dimension", size, "an even number from 4 up")
    if kind == "su" or (kind == "yarn" and rope.get("long_factor")):  # as early Phi-3 spelt it
        kind = "longrope"
    if not isinstance(kind, str) or kind not in _VARIANTS:
        known = ", ".join(_VARIANTS)
        raise TreadleError(f"RoPE scaling {kind!r} is not supported; treadle has {known}")
    frequencies, scale, magnitude = _VARIANTS[kind](rope, size)
    if rope.get("frequency_divisors"):
        frequencies /= _divisors(rope, "frequency_divisors", size)
    return Rope(frequencies / (config.overrides.rope_scale or scale), magnitude)


def yarn_score_factor(config: Config) -> float:
    """DeepSeek's factor for attention scores, which covers the features without RoPE too."""
    rope = _parameters(config)
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1
    return _yarn_growth(rope.number("factor"), rope.number("mscale_all_dim")) ** 2


def query_growth(config: Config) -> NDArray[np.float32] | None:
    """What Ministral 3 adds to a factor of one for its queries, at each position, if anything.

    It grows by a step at each multiple of the original length.
    """
    rope = _parameters(config)
    if not rope.get("llama_4_scaling_beta"):
        return None
    multiples = np.arange(config.length) // rope.count("original_max_position_embeddings")
    growth = rope.number("llama_4_scaling_beta") * np.log1p(multiples)
    return growth.astype(np.float32) if growth.any() else None


def _divisors(rope: Config, name: str, size: int) -> Frequencies:
    divisors = rope.get(name)
    is_whole = isinstance(divisors, list) and len(divisors) == size // 2
    if not is_whole or not all(type(n) in (int, float) and 0 < n < 1e38 for n in divisors):
        raise invalid(name, divisors, f"{size // 2} positive numbers")
    return np.array(divisors, float)


def _parameters(config: Config) -> Config:
    """The RoPE settings, whether spelt at the top level, in rope_scaling or in rope_parameters."""
    settings = dict(config.settings)
    for name in ("rope_parameters", "rope_scaling"):
        section = config.get(name, {})
        if not isinstance(section, dict) or any(isinstance(v, dict) for v in section.values()):
            raise invalid(name, section, "one set of RoPE settings")
        if "type" in section:
            settings["rope_type"] = section["type"]
        settings |= section
    lengths = {"max_position_embeddings": config.get("max_position_embeddings")}
    return replace(config, settings=settings | lengths)


class _Scaled(NamedTuple):
    """What a RoPE variant gives."""

    frequencies: Frequencies
    scale: float = 1.0  # that positions are divided by, unless --rope-scale replaces it
    magnitude: float = 1.0  # of the cosines and sines


def _theta(rope: Config, size: int, alpha: float = 1.0) -> float:
    """The base of the frequencies, after NTK scaling by `alpha` and by --rope-alpha."""
    alpha *= rope.overrides.rope_alpha or 1.0
    return float(rope.number("rope_theta", 10000) * alpha ** (size / (size - 2)))


def _frequencies(rope: Config, size: int, alpha: float = 1.0) -> Frequencies:
    return _theta(rope, size, alpha) ** -(np.arange(0, size, 2) / size)


def _blend(frequencies: Frequencies, factor: float, stretched: Frequencies) -> Frequencies:
    share: Frequencies = stretched.clip(0, 1)
    return frequencies * (1 - share) + frequencies / factor * share


def _dynamic(rope: Config, size: int) -> _Scaled:
    """Dynamic NTK, fixed for the longest sequence so that cached keys stay valid as one grows."""
    excess = rope.length / rope.trained_length - 1
    alpha = rope.number("factor") * excess + 1 if excess > 0 else 1.0
    return _Scaled(_frequencies(rope, size, alpha))


def _llama3(rope: Config, size: int) -> _Scaled:
    """Llama 3's, which stretches the features with few rotations within the original length."""
    frequencies = _frequencies(rope, size)
    rotations = rope.count("original_max_position_embeddings") * frequencies / (2 * math.pi)
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    stretched = (many - rotations) / max(many - few, 1e-9)
    return _Scaled(_blend(frequencies, rope.number("factor"), stretched))


def _proportional(rope: Config, size: int) -> _Scaled:
    """Gemma 4's partial rotary, whose frequencies are the first of a whole head's."""
    frequencies = _frequencies(rope, size)
    frequencies[int(rope.number("partial_rotary_factor", 1) * size // 2) :] = 0
    return _Scaled(frequencies, rope.number("factor", 1))


def _longrope(rope: Config, size: int) -> _Scaled:
    original = rope.count("original_max_position_embeddings")
    divisors = _divisors(rope, "long_factor" if rope.length > original else "short_factor", size)
    stretch = max(1, rope.number("factor", rope.trained_length / original))
    usual = math.sqrt(1 + math.log(stretch) / math.log(max(2, original)))
    magnitude = rope.number("attention_factor", usual)
    return _Scaled(_frequencies(rope, size) / divisors, magnitude=magnitude)


def _yarn(rope: Config, size: int) -> _Scaled:
    original = rope.count("original_max_position_embeddings", rope.trained_length)
    factor, half = rope.number("factor", rope.trained_length / original), size // 2
    if (theta := _theta(rope, size)) <= 1:
        raise invalid("rope_theta", theta, "more than 1")

    def feature_making(rotations: float) -> float:
        return half * math.log(original / (rotations * 2 * math.pi)) / math.log(theta)

    low = feature_making(rope.number("beta_fast", 32))
    high = feature_making(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * half - 1)
    stretched = (np.arange(half) - low) / (high - low or 0.001)
    usual = _yarn_growth(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        rotary, whole = (rope.number(name) for name in ("mscale", "mscale_all_dim"))
        usual = _yarn_growth(factor, rotary) / _yarn_growth(factor, whole)
    magnitude = rope.number("attention_factor", usual)
    return _Scaled(_blend(_frequencies(rope, size), factor, stretched), magnitude=magnitude)


def _yarn_growth(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


# The RoPE variants by a config's `rope_type`, each a function of the settings and the rotary
# dimension. To add a variant, add a row.
_VARIANTS: dict[str, Callable[[Config, int], _Scaled]] = {
    "default": lambda rope, size: _Scaled(_frequencies(rope, size)),
    "mrope": lambda rope, size: _Scaled(_frequencies(rope, size)),  # the same, but for images
    "linear": lambda rope, size: _Scaled(_frequencies(rope, size), rope.number("factor")),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
