"""llama.cpp's field `samplers`, which lists the samplers that are on, in their order."""

from typing import Any

from treadle.server.errors import unsupported

# llama.cpp's name for each sampler, in the order that ours run, with the values that turn it off.
_SAMPLERS: dict[str, dict[str, Any]] = {
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "dry": {"dry_multiplier": 0},
    "temperature": {"temperature": 1},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "typ_p": {"typical_p": 1},
    "xtc": {"xtc_probability": 0},
}
_SAMPLER_NAMES = dict(zip("edtkpmyx", _SAMPLERS, strict=True)) | {
    "i": "infill",
    "temp": "temperature",
    "nucleus": "top_p",
    "typical": "typ_p",
    "typical_p": "typ_p",
    "typ": "typ_p",
}
NO_PENALTIES = _SAMPLERS["penalties"]


def sampler_names(samplers: str | list[str]) -> list[str]:
    """llama.cpp's `samplers`, which has a name or a letter for each."""
    names = (each.replace("-", "_") for each in samplers)
    return list(dict.fromkeys(_SAMPLER_NAMES.get(name, name) for name in names))


def in_sampler_order(settings: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """The settings with only the named samplers on. Only the temperature's place can be chosen."""
    for name in _SAMPLERS.keys() - names:
        settings = settings | _SAMPLERS[name]

    def is_on(name: str) -> bool:
        return any(settings[key] not in (None, off) for key, off in _SAMPLERS.get(name, {}).items())

    on = list(filter(is_on, names))
    usual = [name for name in _SAMPLERS if name in on]
    late = sorted(usual, key=lambda name: name == "temperature")
    if on not in (usual, late):
        raise unsupported("samplers in this order", f"use {', '.join(late)}")
    is_late = on != usual or names[-1] == "temperature"
    return settings | {"temperature_last": True} if is_late else settings
