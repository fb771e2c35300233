"""Rotary position encodings, and the ways of stretching them over a longer context."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.graph.ops import Rope
from treadle.models.config import Config, invalid

Frequencies = NDArray[np.float64]


NO_ROPE = Rope(np.zeros(0))


def settings_for(config: Config, layer_type: str) -> Config:
    """For families whose sliding layers have RoPE settings of their own."""
    sections = config.get("rope_parameters")
    if isinstance(sections, dict) and layer_type in sections:
        return config.with_settings(rope_parameters=sections[layer_type], rope_scaling=None)
    if layer_type == "sliding_attention" and (theta := config.get("rope_local_base_freq")):
        return config.with_settings(rope_parameters={"rope_theta": theta}, rope_scaling=None)
    return config


def with_usual_length(config: Config) -> Config:
    """LongRoPE differs for sequences past its original length, so those have to be asked for."""
    for section in map(config.get, ("rope_parameters", "rope_scaling")):
        if isinstance(section, dict) and "long_factor" in section and not config.overrides.length:
            original = _parameters(config).count("original_max_position_embeddings")
            return replace(config, overrides=replace(config.overrides, length=original))
    return config


def rope_from(config: Config, size: int, partial_rotary: bool = False) -> Rope:
    """`size` is a head's. In some families, only its first features turn."""
    rope = _parameters(config)
    kind = rope.get("rope_type", rope.get("type", "default"))
    share = rope.number("partial_rotary_factor", 1)
    if partial_rotary:
        whole, size = size, config.count("rotary_dim", max(1, int(size * share)))
        if size > whole:
            raise invalid("the number of features that turn", size, f"{whole} or less")
    elif kind != "proportional":
        rope.require("partial_rotary_factor", 1)
    config.require("rotary_dim", size)
    if size % 2 or size < 4:
        raise invalid("the number of features that turn", size, "an even number from 4 up")
    length, overrides = config.length, config.overrides

    alpha = overrides.rope_alpha or 1.0
    if kind == "dynamic" and length > config.trained_length:
        # Fixed for the longest sequence, so that cached keys stay valid as a sequence grows.
        alpha *= rope.number("factor") * (length / config.trained_length - 1) + 1
    theta = rope.number("rope_theta", 10000) * alpha ** (size / (size - 2))
    frequencies = theta ** -(np.arange(0, size, 2) / size)

    scale, magnitude = 1.0, 1.0
    if kind == "linear":
        scale = rope.number("factor")
    elif kind == "llama3":
        frequencies = _llama3(frequencies, rope)
    elif kind == "proportional":
        frequencies[int(share * size // 2) :] = 0
        scale = rope.number("factor", 1)
    elif kind in ("longrope", "su") or (kind == "yarn" and rope.get("long_factor")):
        original = rope.count("original_max_position_embeddings")
        frequencies /= _divisors(rope, "long_factor" if length > original else "short_factor", size)
        stretch = max(1, rope.number("factor", config.trained_length / original))
        usual = math.sqrt(1 + math.log(stretch) / math.log(max(2, original)))
        magnitude = rope.number("attention_factor", usual)
    elif kind == "yarn":
        original = rope.count("original_max_position_embeddings", config.trained_length)
        factor = rope.number("factor", config.trained_length / original)
        frequencies = _yarn(frequencies, theta, factor, original, rope)
        magnitude = rope.number("attention_factor", _yarn_magnitude(factor, rope))
    elif kind not in ("default", "dynamic"):
        raise TreadleError(
            f"RoPE scaling of the kind {kind!r} is not supported; "
            "treadle has linear, dynamic, llama3, yarn, longrope and proportional"
        )
    if rope.get("frequency_divisors"):
        frequencies /= _divisors(rope, "frequency_divisors", size)
    return Rope(frequencies / (overrides.rope_scale or scale), magnitude)


def yarn_score_factor(config: Config) -> float:
    """DeepSeek's, which applies to the features that do not turn as well."""
    rope = _parameters(config)
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1
    return _yarn_growth(rope.number("factor"), rope.number("mscale_all_dim")) ** 2


def _divisors(rope: Config, name: str, size: int) -> Frequencies:
    divisors = rope.get(name)
    is_whole = isinstance(divisors, list) and len(divisors) == size // 2
    if not is_whole or not all(type(n) in (int, float) and 0 < n < 1e38 for n in divisors):
        raise invalid(name, divisors, f"{size // 2} positive numbers")
    return np.array(divisors, float)


def _parameters(config: Config) -> Config:
    """The settings, whether spelt at the top level, in rope_scaling or in rope_parameters."""
    settings = dict(config.settings)
    for name in ("rope_parameters", "rope_scaling"):
        section = config.get(name, {})
        if not isinstance(section, dict) or any(isinstance(v, dict) for v in section.values()):
            raise invalid(name, section, "one set of RoPE settings")
        if "type" in section:
            settings["rope_type"] = section["type"]
        settings |= section
    return Config(settings)


def _blend(frequencies: Frequencies, factor: float, stretched: Frequencies) -> Frequencies:
    share: Frequencies = stretched.clip(0, 1)
    return frequencies * (1 - share) + frequencies / factor * share


def _llama3(frequencies: Frequencies, rope: Config) -> Frequencies:
    """Stretch the features that turn only a few times within the original context."""
    turns = rope.count("original_max_position_embeddings") * frequencies / (2 * math.pi)
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return _blend(frequencies, rope.number("factor"), (many - turns) / max(many - few, 1e-9))


def _yarn(
    frequencies: Frequencies, theta: float, factor: float, original: int, rope: Config
) -> Frequencies:
    half = len(frequencies)
    if theta <= 1:
        raise invalid("rope_theta", theta, "more than 1")

    def feature_making(turns: float) -> float:
        return half * math.log(original / (turns * 2 * math.pi)) / math.log(theta)

    low = feature_making(rope.number("beta_fast", 32))
    high = feature_making(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * half - 1)
    return _blend(frequencies, factor, (np.arange(half) - low) / (high - low or 0.001))


def _yarn_magnitude(factor: float, rope: Config) -> float:
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        turning, whole = (rope.number(name) for name in ("mscale", "mscale_all_dim"))
        return _yarn_growth(factor, turning) / _yarn_growth(factor, whole)
    return _yarn_growth(factor)


def _yarn_growth(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
