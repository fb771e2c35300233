"""Model definitions, and their registry. A definition makes a `Model` with a `ModelBuilder`."""

from collections.abc import Callable
from importlib import import_module

from treadle.errors import TreadleError
from treadle.graph.draft_head import DraftHead
from treadle.graph.model import Model
from treadle.models import bert, draft_heads, gemma
from treadle.models.builder import ModelBuilder, check_all_used
from treadle.models.config import Config
from treadle.models.pooling import HEAD_TENSORS
from treadle.weights import Weights

# The registry: each module, and its model definitions, which are named as a config's `model_type`.
# To add an architecture, write its definition, like those in llama.py, and name it here.
_REGISTRY = {
    "llama": "llama mistral phi3 qwen2 qwen3 smollm3 mixtral qwen3_moe glm4_moe",
    "gemma": "gemma2 gemma3_text gemma4_text",
    "gpt2": "gpt2",
    "gpt_oss": "gpt_oss",
    "deepseek": "deepseek_v3",
    "qwen3_5": "qwen3_5_text qwen3_5_moe_text qwen3_next",
    "lfm2": "lfm2",
    "nemotron_h": "nemotron_h",
    "rwkv": "rwkv4 rwkv5 rwkv6 rwkv7",
}
ARCHITECTURES: dict[str, Callable[[ModelBuilder], Model]] = {
    name: getattr(import_module(f"{__name__}.{module}"), name)
    for module, names in _REGISTRY.items()
    for name in names.split()
}
# Those that can only embed and rerank.
ENCODERS = {"bert": bert.bert, "modernbert": bert.modernbert}
# The definitions of draft heads, by the `model_type` of their checkpoints. MTP has its model's.
_DRAFT_HEADS: dict[str, Callable[[ModelBuilder, Model], DraftHead]] = {
    "qwen3_5_text": draft_heads.qwen3_5_mtp,
    "qwen3_5_moe_text": draft_heads.qwen3_5_mtp,
    "qwen3_next": draft_heads.qwen3_5_mtp,
    "glm4_moe": draft_heads.glm4_moe_mtp,
    "deepseek_v3": draft_heads.deepseek_v3_mtp,
    "gemma4_assistant": gemma.gemma4_assistant,
    "eagle3": draft_heads.eagle3,
}
# The architectures that are published with draft heads, which are worth looking for.
WITH_DRAFT_HEADS = {"gemma4_text", *ARCHITECTURES.keys() & _DRAFT_HEADS.keys()}


def build_model(config: Config, weights: Weights) -> Model:
    """The model of the config's architecture. Every tensor must find a place in it."""
    name, known = config.get("model_type"), ARCHITECTURES | ENCODERS
    if not isinstance(name, str) or name not in known:
        raise TreadleError(
            f"the architecture {name!r} is not supported; treadle runs {', '.join(known)}"
        )
    if not is_encoder(config):
        config.require("is_causal", True)
    config.require("attention_temperature_scale", 0)
    model = known[name](ModelBuilder(config, weights))
    check_all_used(name, weights)
    return model


def build_pooled_model(config: Config, weights: Weights) -> Model:
    """An embedding model or a reranker, up to its pooling.

    Its hidden states take the place of the logits, and its head is never run.
    """
    weights.unused -= {name for name in weights.unused if HEAD_TENSORS.match(name)}
    model = build_model(config.with_settings(tie_word_embeddings=True), weights)
    return model.with_outputs(logits=model.outputs["hidden"])


def is_encoder(config: Config) -> bool:
    """Whether each token sees the whole text."""
    name, both_ways = str(config.get("model_type")), config.get("use_bidirectional_attention")
    return name in ENCODERS or (name in ("gemma2", "gemma3_text") and both_ways is True)


def build_draft_head(config: Config, weights: Weights, model: Model) -> DraftHead:
    """The draft head of the config's architecture, for this model."""
    if (name := str(config.get("model_type"))) not in _DRAFT_HEADS:
        raise TreadleError(
            f"a draft head of the architecture {name!r:.60} is not supported; treadle runs those "
            f"of {', '.join(_DRAFT_HEADS)}"
        )
    head = _DRAFT_HEADS[name](ModelBuilder(config, weights), model)
    check_all_used(name, weights)
    return head
