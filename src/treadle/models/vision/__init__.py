"""Vision families, and their registry.

A family is an image processor (processors.py), the definition of a tower (towers.py), and the
settings that its files may leave out (defaults.py). To add one, write those and a row of
`_FAMILIES`, and translate its names in `formats/hf/towers.py` and `formats/gguf/mmproj.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.graph.model import Model
from treadle.graph.ops import attention_layers
from treadle.graph.tower import ImageInputs, Tower
from treadle.models.attention import FULL
from treadle.models.builder import check_all_used
from treadle.models.config import Config, invalid
from treadle.models.vision import defaults, processors, towers
from treadle.models.vision.builder import TowerBuilder
from treadle.weights import Weights


class _Family(NamedTuple):
    processor: type[processors.Processor]
    tower: Callable[[TowerBuilder], Tower]
    defaults: dict[str, Any]


# By the `model_type` of a tower's config.
_FAMILIES = {
    "idefics3": _Family(processors.Idefics3, towers.idefics3, defaults.IDEFICS3),
    "gemma3": _Family(processors.Gemma3, towers.gemma3, defaults.GEMMA3),
    "gemma4": _Family(processors.Gemma4, towers.gemma4, defaults.GEMMA4),
    "gemma4_unified": _Family(processors.Gemma4, towers.gemma4_unified, defaults.GEMMA4),
    "mistral3": _Family(processors.Pixtral, towers.mistral3, defaults.MISTRAL3),
    "qwen2_5_vl": _Family(processors.Qwen, towers.qwen2_5_vl, defaults.QWEN2_5_VL),
    "qwen3_vl": _Family(processors.Qwen, towers.qwen3_vl, defaults.QWEN3_VL),
}


class VisionModel:
    """A language model's way to see. Only `build_tower` needs more than the tower's settings.

    `limit` is the most tokens that an image is to become, if not the family's usual number.
    `tokens` is the model's vocabulary, where that is at hand, as it is in a GGUF file.
    """

    def __init__(
        self, settings: dict[str, Any], model: Model, limit: int | None, tokens: Sequence[str] = ()
    ) -> None:
        self._name = str(settings.get("model_type"))
        if self._name not in _FAMILIES:
            raise TreadleError(
                f"a vision tower of the type {self._name!r:.60} is not supported; treadle runs "
                f"those of {', '.join(_FAMILIES)}"
            )
        self._family = _FAMILIES[self._name]
        self._config = Config(self._family.defaults | settings)
        self.processor = self._family.processor(self._config, limit)
        marker, token = self.processor.marker, self.processor.token
        if tokens and marker not in tokens:  # a text model may have a vision model's very shape
            raise TreadleError(f"the model has no token {marker}, so the tower is another model's")
        token_id = self._config.get("image_token_id", tokens.index(token) if token in tokens else 0)
        is_known = type(token_id) is int and 0 <= token_id < model.vocabulary
        self.inputs = _image_inputs(self._config, model, token_id if is_known else 0)

    def build_tower(self, weights: Weights) -> Tower:
        """The tower's graphs. Every tensor must find a place in them."""
        net = TowerBuilder(self._config, weights, self.processor, self.inputs.hidden_size)
        tower = self._family.tower(net)
        check_all_used(self._name, weights)
        return tower


def _image_inputs(config: Config, model: Model, token_id: int) -> ImageInputs:
    spans, deepstack = config.get("bidirectional_layers"), "deepstack_visual_indexes"
    return ImageInputs(
        model.embedding.width,
        token_id,
        len(towers.layer_numbers(config, deepstack)) if config.get(deepstack) else 0,
        _rope_axes(config, model) if config.get("mrope_section") else None,
        is_bidirectional=bool(spans),
        causal_layers=[FULL] if spans == "sliding" else [],
    )


def _rope_axes(config: Config, model: Model) -> NDArray[np.intp]:
    """Which frequencies M-RoPE gives to time, which to an image's rows and which to its columns."""
    count = max((len(op.rope.frequencies) for op in attention_layers(model.logits)), default=0)
    section, is_interleaved = config.get("mrope_section"), config.flag("mrope_interleaved", False)
    is_list = isinstance(section, list) and all(type(n) is int and 0 <= n < 2**16 for n in section)
    if not is_list or len(section) != 3 or not (is_interleaved or sum(section) == count):
        raise invalid("mrope_section", section, f"three whole numbers whose sum is {count}")
    if not is_interleaved:
        return np.arange(3).repeat(section)
    turns, axes = np.divmod(np.arange(count), 3)
    return np.where(turns < np.array(section)[axes], axes, 0)
