"""The model builder: the layers that model definitions are composed of."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, count, takewhile
from operator import add

import numpy as np

from treadle.errors import TreadleError
from treadle.graph import maths
from treadle.graph.model import Model
from treadle.graph.ops import Columns, Embed, Linear, Op, TokenShift, Vector
from treadle.models.config import Config, invalid
from treadle.weights import Weights

MAX_HEAD_SIZE = 512
_MAX_TAPS = 8
_ACTIVATIONS: dict[str, Callable[[Op], Op]] = {
    "silu": maths.silu,
    "swish": maths.silu,
    "gelu": maths.exact_gelu,
    "gelu_new": maths.gelu,
    "gelu_pytorch_tanh": maths.gelu,
    "relu2": lambda x: maths.square(maths.maximum(x, 0)),
}


class ModelBuilder:
    """Makes a model's layers from its config and weights, and notes its named parts.

    A model definition calls it `net`. It starts from `embedding`, passes the residual stream
    through `block` after each block, and ends with `with_head`. Layers are named as in Hugging Face
    checkpoints.
    """

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights = config, weights
        self._blocks: list[Op] = []
        self._layer_inputs: list[Op] = []

    def set_defaults(self, **defaults: object) -> Config:
        """Give these values to the settings that the config lacks. A null stays so."""
        self.config = replace(self.config, settings={**defaults, **self.config.settings})
        return self.config

    def embedding(self, name: str = "model.embed_tokens") -> Op:
        """The tokens' embeddings, which start the residual stream."""
        self._embedding = self.table(name, self.config.count("hidden_size"))
        return self.stream(self._embedding)

    def stream(self, x: Op) -> Op:
        """Note that x is now the residual stream, and return it."""
        self._stream = x
        return x

    def block(self, x: Op) -> Op:
        """Note that x is the residual stream at the end of a block, and return it."""
        self._blocks.append(x)
        return self.stream(x)

    def with_head(self, hidden: Op, name: str = "lm_head") -> Model:
        """The finished model, given the final norm's result."""
        vocabulary = self._embedding.table.shape[0]
        if self.config.flag("tie_word_embeddings", False):
            self.ignore([name])  # a copy: a stored head that differs unties the config
            head = Linear(hidden, self._embedding.table)
        else:
            head = self.linear(name, hidden, vocabulary)
        outputs = {"logits": head, "hidden": hidden}
        return Model(self._embedding, self._blocks, head, vocabulary, outputs, self._layer_inputs)

    def layers(self) -> Iterator[tuple[int, str]]:
        """Each layer's index and name. The residual stream between the layers is noted."""
        self._layer_inputs.append(self._stream)
        for index in range(self.config.count("num_hidden_layers")):
            yield index, f"model.layers.{index}"
            self._layer_inputs.append(self._stream)

    def table(self, name: str, width: int) -> Embed:
        """A lookup in a table with a row for each token id."""
        return Embed(self.weights.matrix(f"{name}.weight", self.config.count("vocab_size"), width))

    def linear(
        self, name: str, x: Op, width: int, biased: bool = False, keeps_floats: bool = False
    ) -> Linear:
        """x times a stored matrix. It has a bias if one is stored, and with `biased` it must."""
        biased = biased or f"{name}.bias" in self.weights
        bias = self.weights.vector(f"{name}.bias", width) if biased else None
        matrix = self.weights.matrix(f"{name}.weight", width, x.width)
        return Linear(x, matrix, bias, keeps_floats=keeps_floats)

    def linears(
        self, module: str, joined: str, x: Op, widths: dict[str, int], biased: bool = False
    ) -> list[Op]:
        """Several matmuls of x, stored apart under their names or together as `joined`."""
        if f"{module}.{joined}.weight" not in self.weights:
            return [self.linear(f"{module}.{name}", x, n, biased) for name, n in widths.items()]
        whole = self.linear(f"{module}.{joined}", x, sum(widths.values()), biased)
        return split(whole, *widths.values())

    def rms_norm(self, name: str, x: Op, group: int = 0) -> Op:
        """RMSNorm, with one weight for all groups. Some families store each weight less one."""
        weight = self.weights.vector(f"{name}.weight", group or x.width)
        weight = weight + np.float32(self.config.flag("norms_add_one", False))
        return self.plain_norm(x, group) * np.resize(weight, x.width)

    def plain_norm(self, x: Op, group: int = 0) -> Op:
        """RMSNorm without a weight."""
        return maths.rms_norm(x, self.config.number("rms_norm_eps", 1e-6), group)

    def layer_norm(self, name: str, x: Op) -> Op:
        weight, bias = (self.weights.vector(f"{name}.{n}", x.width) for n in ("weight", "bias"))
        return maths.standardize(x, self.config.number("layer_norm_epsilon", 1e-5)) * weight + bias

    def activation(self, x: Op) -> Op:
        self.config.require("hidden_act", *_ACTIVATIONS)
        return _ACTIVATIONS[self.config.get("hidden_act", "silu")](x)

    def mlp(self, name: str, x: Op, width: int) -> Op:
        hidden = self.activation(self.linear(f"{name}.up_proj", x, width))
        return self.linear(f"{name}.down_proj", hidden, x.width)

    def gated_mlp(self, name: str, x: Op, width: int = 0) -> Op:
        """A gated MLP, such as SwiGLU."""
        biased = self.config.flag("mlp_bias", False)

        def part(suffix: str, width: int) -> Op:
            widths = {f"gate_proj{suffix}": width, f"up_proj{suffix}": width}
            gate, up = self.linears(name, "gate_up_proj", x, widths, biased)
            hidden = self.activation(gate) * up
            return self.linear(f"{name}.down_proj{suffix}", hidden, x.width, biased and not suffix)

        slices = self._slices(f"{name}.up_proj", width or self.config.count("intermediate_size"))
        return reduce(add, (part(*each) for each in slices))

    def stored_width(self, mlp: str) -> int:
        """An MLP's width by its weights, as it may vary by layer or go unrecorded."""
        return self.weights.shape(f"{mlp}.down_proj.weight")[1]

    def _slices(self, name: str, width: int) -> list[tuple[str, int]]:
        """A very wide MLP may be stored as several narrower ones: their suffixes and widths."""
        suffixes = map(".slice.{}".format, count())
        present = takewhile(lambda suffix: f"{name}{suffix}.weight" in self.weights, suffixes)
        slices = [(suffix, self.weights.shape(f"{name}{suffix}.weight")[0]) for suffix in present]
        if slices and sum(size for _, size in slices) < width:
            self.weights.shape(f"{name}.slice.{len(slices)}.weight")  # names the missing one
        return slices or [("", width)]

    def convolution(self, name: str, x: Op, setting: str, default: int) -> Op:
        """A causal depthwise convolution, over as many tokens as the setting says."""
        if (taps := self.config.count(setting, default)) > _MAX_TAPS:
            raise invalid(setting, taps, f"{_MAX_TAPS} or less")
        weights = self.weights.matrix(f"{name}.weight", x.width, taps).dequantize()
        rows = accumulate(range(1, taps), lambda row, _: TokenShift(row), initial=x)
        terms = (row * tap.copy() for row, tap in zip(rows, weights.T[::-1], strict=True))
        total: Op = reduce(add, terms)
        is_biased = f"{name}.bias" in self.weights
        return total + self.weights.vector(f"{name}.bias", x.width) if is_biased else total

    def flat(self, name: str, length: int) -> Vector:
        """A tensor of this many numbers, in whatever shape."""
        shape = self.weights.shape(name)
        shape = shape if math.prod(shape) == length else (1, length)
        return self.weights.matrix(name, *shape).dequantize().ravel()

    def ignore(self, modules: Sequence[str]) -> None:
        """Let these modules' tensors go unused without an error."""
        self.weights.unused -= {f"{name}.{part}" for name in modules for part in ("weight", "bias")}


def split(x: Op, *widths: int) -> list[Op]:
    """Consecutive ranges of x's features, of these widths."""
    return [Columns(x, end - n, end) for n, end in zip(widths, accumulate(widths), strict=True)]


def check_all_used(name: str, weights: Weights) -> None:
    """Refuse weights of which a finished architecture has left any tensor unused."""
    if unused := sorted(weights.unused):
        raise TreadleError(
            f"the {name} architecture has no place for {unused[0]} ({len(unused)} such tensors in "
            "all); use the config that belongs to these weights"
        )
