"""RWKV 4 to 7, with tensors named as in the authors' checkpoints."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from treadle.graph.maths import (
    exp,
    lerp,
    maximum,
    mean,
    rms_norm,
    sigmoid,
    silu,
    square,
    standardize,
    tanh,
)
from treadle.graph.ops import (
    Columns,
    Constant,
    Linear,
    LinearAttention,
    Op,
    TokenShift,
    Vector,
    Wkv4,
)
from treadle.models.builder import MAX_HEAD_SIZE, Blocks
from treadle.models.config import Config, invalid
from treadle.weights import Weights
from treadle.weights.stored import row_range


def rwkv4(config: Config, weights: Weights) -> Op:
    def time_mix(mix: _Mix) -> Op:
        keys, values, receptance = map(mix.project, ("key", "value", "receptance"))
        fading, bonus = (Constant(mix.vector(n, keys)) for n in ("time_decay", "time_first"))
        return sigmoid(receptance) * Wkv4(keys, values, fading, bonus)

    return _model(Blocks(config, weights), "time_mix_", time_mix)


def rwkv5(config: Config, weights: Weights) -> Op:
    def time_mix(mix: _Mix) -> Op:
        r, k, v = map(mix.project, ("receptance", "key", "value"))
        y = _attend(mix, r, k, v, Constant(mix.vector("time_decay", k)))
        return y * silu(mix.project("gate")) if f"{mix.name}.gate.weight" in weights else y

    return _model(Blocks(config, weights), "time_mix_", time_mix)


def rwkv6(config: Config, weights: Weights) -> Op:
    def time_mix(mix: _Mix) -> Op:
        rank, width = config.count("mix_rank"), mix.x.width
        choices = mix.low_rank("time_maa_w1", mix.shifted("x"), 5 * rank)
        expansions = weights.matrix(f"{mix.name}.time_maa_w2", 5 * width, rank)
        shifted = {}
        for n, role in enumerate("wkvrg"):
            choice = tanh(Columns(choices, n * rank, (n + 1) * rank))
            matrix = row_range(expansions, n * width, (n + 1) * width)
            share = Linear(choice, matrix, mix.vector(f"time_maa_{role}", mix.x), keeps_floats=True)
            shifted[role] = lerp(mix.x, mix.before, share)
        r, k, v, g = (mix.project(n, shifted[n[0]]) for n in ("receptance", "key", "value", "gate"))
        hidden = tanh(mix.low_rank("time_decay_w1", shifted["w"], config.count("decay_rank")))
        decays = exp(-exp(mix.low_rank("time_decay_w2", hidden, k.width, "time_decay")))
        return _attend(mix, r, k, v, decays) * silu(g)

    return _model(Blocks(config, weights), "time_maa_", time_mix)


def rwkv7(config: Config, weights: Weights) -> Op:
    first_values: list[Op] = []

    def time_mix(mix: _Mix) -> Op:
        size = mix.head_size
        r, k, v = map(mix.project, ("receptance", "key", "value"))

        def adapter(role: str, activation: Callable[[Op], Op] = lambda x: x) -> Op:
            hidden = mix.low_rank(f"{role}1", mix.shifted(role), config.count(f"{role}_rank"))
            bias = "" if role == "g" else f"{role}0"
            return mix.low_rank(f"{role}2", activation(hidden), k.width, bias)

        decays = exp(sigmoid(adapter("w", tanh)) * -math.exp(-0.5))
        rate = sigmoid(adapter("a"))
        unit_keys = rms_norm(k * mix.vector("k_k", k), 1e-24 / size, size) * size**-0.5
        k = k * ((rate - 1) * mix.vector("k_a", k) + 1)
        if first_values:
            v = lerp(v, first_values[0], sigmoid(adapter("v")))
        else:
            first_values.append(v)
        y = LinearAttention(r, k, v, decays, k.width // size, unit_keys, -unit_keys * rate)
        return (mix.head_norm(y) + mix.bonus("r_k", r, k, v)) * adapter("g", sigmoid)

    return _model(Blocks(config, weights), "x_", time_mix)


def _model(blocks: Blocks, shares: str, time_mix: Callable[["_Mix"], Op]) -> Op:
    embedding = blocks.embedding("emb")
    x = blocks.layer_norm("blocks.0.ln0", embedding)
    for index in range(blocks.config.count("num_hidden_layers")):
        layer = f"blocks.{index}"
        normed = blocks.layer_norm(f"{layer}.ln1", x)
        mixed = time_mix(_Mix(blocks, f"{layer}.att", shares, normed, TokenShift(normed)))
        x = x + blocks.linear(f"{layer}.att.output", mixed, x.width)
        normed = blocks.layer_norm(f"{layer}.ln2", x)
        x = x + _channel_mix(_Mix(blocks, f"{layer}.ffn", shares, normed, TokenShift(normed)))
    return blocks.head(blocks.layer_norm("ln_out", x), embedding, "head")


def _channel_mix(mix: "_Mix") -> Op:
    keys = mix.linear("key", mix.shifted("k"), mix.blocks.config.count("intermediate_size"))
    values = mix.linear("value", square(maximum(keys, 0)), mix.x.width)
    if mix.shares == "x_":
        return values
    return sigmoid(mix.linear("receptance", mix.shifted("r"), values.width)) * values


def _attend(mix: "_Mix", r: Op, k: Op, v: Op, decays: Op) -> Op:
    past = LinearAttention(r, k, v, decays, k.width // mix.head_size, reads_first=True)
    return mix.head_norm(past + mix.bonus("time_faaaa", r, k, v))


@dataclass(frozen=True)
class _Mix:
    """A layer's time mix or channel mix, which sees a token's row and that of the one before."""

    blocks: Blocks
    name: str
    shares: str  # starts the names of the vectors that blend the two rows
    x: Op
    before: Op

    @property
    def width(self) -> int:
        return self.blocks.config.count("attention_hidden_size", self.x.width)

    @property
    def head_size(self) -> int:
        size = self.blocks.config.count("head_size")
        if self.width % size or size > MAX_HEAD_SIZE:
            raise invalid("head_size", size, f"a divisor of {self.width}, up to {MAX_HEAD_SIZE}")
        return size

    def vector(self, name: str, like: Op) -> Vector:
        return self.blocks.weights.vector(f"{self.name}.{name}", like.width)

    def shifted(self, role: str) -> Op:
        share = self.vector(self.shares + role, self.x)
        if self.shares == "time_mix_":  # these are the present token's shares
            share = np.float32(1) - share
        return lerp(self.x, self.before, share)

    def linear(self, name: str, x: Op, width: int) -> Op:
        return self.blocks.linear(f"{self.name}.{name}", x, width)

    def project(self, name: str, x: Op | None = None) -> Op:
        return self.linear(name, x or self.shifted(name[0]), self.width)

    def low_rank(self, name: str, x: Op, width: int, bias: str = "") -> Op:
        matrix = self.blocks.weights.matrix(f"{self.name}.{name}", width, x.width)
        product = Linear(x, matrix, keeps_floats=True)
        return replace(product, bias=self.vector(bias, product)) if bias else product

    def bonus(self, name: str, r: Op, k: Op, v: Op) -> Op:
        """What a token reads of its own value."""
        return mean(r * k * (self.vector(name, k) * self.head_size), self.head_size) * v

    def head_norm(self, y: Op) -> Op:
        epsilon = self.blocks.config.number("group_norm_epsilon", 64e-5)
        normed = standardize(y, epsilon, self.head_size)
        return normed * self.vector("ln_x.weight", y) + self.vector("ln_x.bias", y)
