"""Architectures: config and weights in, graph out."""

from collections.abc import Callable

from treadle.errors import TreadleError
from treadle.graph.ops import Op
from treadle.models.config import Config
from treadle.models.deepseek import deepseek_v3
from treadle.models.gemma import gemma2, gemma3_text, gemma4_text
from treadle.models.gpt2 import gpt2
from treadle.models.gpt_oss import gpt_oss
from treadle.models.lfm2 import lfm2
from treadle.models.llama import (
    glm4_moe,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    smollm3,
)
from treadle.models.nemotron_h import nemotron_h
from treadle.models.qwen3_5 import qwen3_5_text
from treadle.models.rwkv import rwkv4, rwkv5, rwkv6, rwkv7
from treadle.weights import Weights

_PAGES = (
    *(llama, mistral, phi3, qwen2, qwen3, smollm3, gemma2, gemma3_text, gemma4_text, gpt2),
    *(mixtral, qwen3_moe, glm4_moe, gpt_oss, deepseek_v3),
    *(qwen3_5_text, lfm2, nemotron_h, rwkv4, rwkv5, rwkv6, rwkv7),
)
ARCHITECTURES: dict[str, Callable[[Config, Weights], Op]] = {page.__name__: page for page in _PAGES}
ARCHITECTURES |= dict.fromkeys(["qwen3_next", "qwen3_5_moe_text"], qwen3_5_text)


def build_graph(config: Config, weights: Weights) -> Op:
    """The op whose rows are each token's logits."""
    name = config.get("model_type")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise TreadleError(
            f"the architecture {name!r} is not supported; treadle runs {', '.join(ARCHITECTURES)}"
        )
    logits = ARCHITECTURES[name](config, weights)
    # Old checkpoints store RoPE's frequencies, which follow from the config.
    if unused := sorted(name for name in weights.unused if not name.endswith(".inv_freq")):
        raise TreadleError(
            f"the {name} architecture has no place for {unused[0]} ({len(unused)} such tensors in "
            "all); use the config that belongs to these weights"
        )
    return logits
