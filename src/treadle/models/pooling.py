"""Pooling: how an embedding model or a reranker makes one row of its tokens' hidden states.

Its settings are those of `Checkpoint.pooling`, which `formats/hf/sentence_transformers.py` lists.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.graph import maths
from treadle.graph.ops import Columns, InputRows, Linear, Op
from treadle.models import bert
from treadle.models.builder import ModelBuilder
from treadle.models.config import Config, invalid
from treadle.weights import Dense, Weights, Wrapped
from treadle.weights.stored import in_memory

Task = Literal["generate", "embed", "rerank"]
Rows = NDArray[np.float32]

_TASKS = {
    "generate": ("a generative model", "chats and prompts"),
    "embed": ("an embedding model", "embed or /v1/embeddings"),
    "rerank": ("a reranker", "rerank or /v1/rerank"),
}
# By sentence-transformers' names: from a text's rows, and the place of the first, to one row.
MODES: dict[str, Callable[[Rows, int], Any]] = {
    "cls": lambda rows, first: rows[0],
    "max": lambda rows, first: rows.max(0),
    "mean": lambda rows, first: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, first: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, first: np.average(rows, 0, np.arange(len(rows)) + first + 1),
    "lasttoken": lambda rows, first: rows[-1],
}
# The tensors of all that follows the hidden states, or did so in training.
HEAD_TENSORS = re.compile(r"(head|pooler|score|lm_head|cls|decoder|module_\d+)\.")
_ACTIVATIONS: dict[str, Callable[[Op], Op]] = {  # by the names of torch's classes
    "Identity": lambda x: x,
    "Tanh": maths.tanh,
    "Sigmoid": maths.sigmoid,
    "GELU": maths.exact_gelu,
    "SiLU": maths.silu,
    "ReLU": lambda x: maths.maximum(x, 0),
}


@dataclass(frozen=True)
class Pooling:
    """What an embedding model or a reranker does before and after its layers."""

    task: Task
    modes: tuple[str, ...]  # each gives a row, and those are joined
    head: Op  # a graph of its own, from `InputRows` for the pooled rows to the results
    normalizes: bool
    includes_prompt: bool
    prompts: Mapping[str, str]
    default_prompt: str
    lowercases: bool


def task_of(settings: Config, weights: Weights, is_encoder: bool) -> Task:
    """What a model is for, by its pooling settings and its tensors."""
    task: Task | None = settings.get("task")
    if task == "generate" and is_encoder:
        raise TreadleError("the model is an encoder, which cannot generate; leave --pooling out")
    if task:
        return task
    if "score.weight" in weights:
        return "rerank"
    return "embed" if is_encoder or settings.get("modes") else "generate"


def check_task(task: Task, wanted: Task, name: str = "this model") -> None:
    """Refuse to use a model for what it was not made for."""
    if task != wanted:
        (kind, use), (wanted_kind, _) = _TASKS[task], _TASKS[wanted]
        verb = "chat or generate" if wanted == "generate" else wanted
        hint = " (with --pooling none, a decoder can generate)" if wanted == "generate" else ""
        raise TreadleError(
            f"{name} is {kind}, so it cannot {verb}; use it with {use}, or choose {wanted_kind}"
            + hint
        )


def pooled_config(config: Config, settings: Config, task: Task, is_encoder: bool) -> Config:
    """The config for a task, with its length.

    An encoder's is cut to its positions, as a server's --length may be meant for another model.
    """
    positions = config.trained_length - bert.unused_positions(config)
    length = config.overrides.length or min(positions, settings.count("max_seq_length", positions))
    overrides = replace(config.overrides, length=min(length, positions) if is_encoder else length)
    return replace(config, overrides=overrides).with_settings(takes_pairs=task == "rerank")


def build_pooling(
    task: Task, net: ModelBuilder, settings: Config, is_encoder: bool, find: Callable[[str], int]
) -> Pooling:
    """A model's pooling. `find` gives the id of a token, by its name."""
    is_classifier = "score.weight" in net.weights and task == "rerank"
    usual = "lasttoken"
    if is_encoder:
        usual = net.config.get("classifier_pooling", "cls") if is_classifier else "mean"
    modes = settings.get("modes", [usual])
    if not isinstance(modes, list) or not modes or not all(str(m) in MODES for m in modes):
        raise invalid("pooling_mode", modes, f"some of {', '.join(MODES)}")
    prompts, default = settings.get("prompts", {}), settings.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(
        isinstance(p, str | None) for p in prompts.values()
    ):
        raise invalid("prompts", prompts, "texts by their names")
    if default is not None and str(default) not in prompts:
        raise invalid("default_prompt_name", default, "the name of one of its prompts")

    x: Op = InputRows(net.config.count("hidden_size") * len(modes))
    modules = settings.get("modules", [])
    normalizes = bool(modules) and modules[-1]["type"] == "Normalize"
    for module in modules[:-1] if normalizes else modules:
        x = _module(net, Config(module), x)
    if is_classifier:
        x = bert.classifier(net, x)
    elif task == "rerank" and not is_encoder and isinstance(x, InputRows):
        x = _logit_difference(net, x, find("yes"), find("no"))
    return Pooling(
        task,
        tuple(modes),
        _score(x, settings) if task == "rerank" else x,
        normalizes and task == "embed",
        settings.flag("include_prompt", True),
        {name: prompt or "" for name, prompt in prompts.items()},
        prompts.get(default) or "",
        settings.flag("do_lower_case", False),
    )


def _module(net: ModelBuilder, module: Config, x: Op) -> Op:
    """One of sentence-transformers' modules that follow the pooling."""
    name = module.get("name")
    match module.get("type"):
        case "Dense":
            module.require("use_residual", False)
            y = net.linear(name, x, net.weights.shape(f"{name}.weight")[0])
            return _activation(module, "activation_function", "Tanh")(y)
        case "LayerNorm":
            return ModelBuilder(module, net.weights).layer_norm(name, x)  # with its own epsilon
        case "LogitScore":
            return _logit_difference(net, x, *map(module.get, ("true_token_id", "false_token_id")))
        case "Dropout":
            return x
    raise TreadleError(
        f"the model's modules.json has a {module.get('type')!r:.60} module, which is not supported "
        "there; use a model with Pooling, any of Dense and LayerNorm, and then Normalize"
    )


def _logit_difference(net: ModelBuilder, x: Op, true: Any, false: Any) -> Op:
    """How much more a language model would say one token than another, if that is given."""
    name = "lm_head.weight" if "lm_head.weight" in net.weights else "model.embed_tokens.weight"
    head = net.weights.matrix(name, net.config.count("vocab_size"), x.width)

    def row(token: Any) -> Any:
        if type(token) is not int or not 0 <= token < head.shape[0]:
            raise invalid("true_token_id or false_token_id", token, "a token id")
        if isinstance(head, Wrapped):  # whose rows cannot be read singly
            return head.dequantize()[token : token + 1].copy()
        return head.read(token, token + 1).dequantize()

    return Linear(x, in_memory(Dense(row(true) if false is None else row(true) - row(false))))


def _score(logits: Op, settings: Config) -> Op:
    """A reranker's score. Of two classes, the second is the relevant one unless labels tell."""
    if logits.width > 2:
        raise TreadleError(
            f"the model gives {logits.width} numbers for a text, so it is no reranker; use a "
            "model with one or two classes"
        )
    if logits.width == 1:
        return _activation(settings, "activation_fn", "Sigmoid")(logits)
    margin = Columns(logits, 1, 2) - Columns(logits, 0, 1)
    return maths.sigmoid(-margin if settings.get("labels") == ["yes", "no"] else margin)


def _activation(settings: Config, name: str, usual: str) -> Callable[[Op], Op]:
    if (kind := str(settings.get(name, usual)).rpartition(".")[2]) not in _ACTIVATIONS:
        raise invalid(name, settings.get(name), f"one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[kind]
