"""RWKV 4 to 7, with tensors named as in the authors' checkpoints."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from treadle.graph import maths, ops
from treadle.graph.maths import exp, lerp, rms_norm, sigmoid, silu, tanh
from treadle.graph.model import Model
from treadle.graph.ops import Constant, Linear, LinearAttention, Op, TokenShift, Vector
from treadle.models.builder import MAX_HEAD_SIZE, ModelBuilder
from treadle.models.config import invalid
from treadle.weights.stored import row_range


def rwkv4(net: ModelBuilder) -> Model:
    def time_mix(mix: _Mix) -> Op:
        keys, values, receptance = map(mix.project, ("key", "value", "receptance"))
        decay, bonus = (Constant(mix.vector(n, keys)) for n in ("time_decay", "time_first"))
        return sigmoid(receptance) * ops.Wkv4(keys, values, decay, bonus)

    return _model(net, "time_mix_", time_mix)


def rwkv5(net: ModelBuilder) -> Model:
    def time_mix(mix: _Mix) -> Op:
        r, k, v = map(mix.project, ("receptance", "key", "value"))
        y = _attend(mix, r, k, v, Constant(mix.vector("time_decay", k)))
        return y * silu(mix.project("gate")) if f"{mix.name}.gate.weight" in net.weights else y

    return _model(net, "time_mix_", time_mix)


def rwkv6(net: ModelBuilder) -> Model:
    def time_mix(mix: _Mix) -> Op:
        rank, width = net.config.count("mix_rank"), mix.x.width
        choices = mix.low_rank("time_maa_w1", mix.shifted("x"), 5 * rank)
        expansions = net.weights.matrix(f"{mix.name}.time_maa_w2", 5 * width, rank)
        shifted = {}
        for n, role in enumerate("wkvrg"):
            choice = tanh(ops.Columns(choices, n * rank, (n + 1) * rank))
            matrix = row_range(expansions, n * width, (n + 1) * width)
            share = Linear(choice, matrix, mix.vector(f"time_maa_{role}", mix.x), keeps_floats=True)
            shifted[role] = lerp(mix.x, mix.before, share)
        r, k, v, g = (mix.project(n, shifted[n[0]]) for n in ("receptance", "key", "value", "gate"))
        hidden = tanh(mix.low_rank("time_decay_w1", shifted["w"], net.config.count("decay_rank")))
        decays = exp(-exp(mix.low_rank("time_decay_w2", hidden, k.width, "time_decay")))
        return _attend(mix, r, k, v, decays) * silu(g)

    return _model(net, "time_maa_", time_mix)


def rwkv7(net: ModelBuilder) -> Model:
    first_values: list[Op] = []

    def time_mix(mix: _Mix) -> Op:
        size = mix.head_size
        r, k, v = map(mix.project, ("receptance", "key", "value"))

        def low_rank_mlp(role: str, activation: Callable[[Op], Op] = lambda x: x) -> Op:
            hidden = mix.low_rank(f"{role}1", mix.shifted(role), net.config.count(f"{role}_rank"))
            bias = "" if role == "g" else f"{role}0"
            return mix.low_rank(f"{role}2", activation(hidden), k.width, bias)

        decays = exp(sigmoid(low_rank_mlp("w", tanh)) * -math.exp(-0.5))
        rate = sigmoid(low_rank_mlp("a"))
        unit_keys = rms_norm(k * mix.vector("k_k", k), 1e-24 / size, size) * size**-0.5
        k = k * ((rate - 1) * mix.vector("k_a", k) + 1)
        if first_values:
            v = lerp(v, first_values[0], sigmoid(low_rank_mlp("v")))
        else:
            first_values.append(v)
        y = LinearAttention(r, k, v, decays, k.width // size, unit_keys, -unit_keys * rate)
        return (mix.head_norm(y) + mix.bonus("r_k", r, k, v)) * low_rank_mlp("g", sigmoid)

    return _model(net, "x_", time_mix)


def _model(net: ModelBuilder, prefix: str, time_mix: Callable[["_Mix"], Op]) -> Model:
    x = net.layer_norm("blocks.0.ln0", net.embedding("emb"))
    for index in range(net.config.count("num_hidden_layers")):
        layer = f"blocks.{index}"
        normed = net.layer_norm(f"{layer}.ln1", x)
        mixed = time_mix(_Mix(net, f"{layer}.att", prefix, normed))
        x = net.block(x + net.linear(f"{layer}.att.output", mixed, x.width))
        normed = net.layer_norm(f"{layer}.ln2", x)
        x = net.block(x + _channel_mix(_Mix(net, f"{layer}.ffn", prefix, normed)))
    return net.with_head(net.layer_norm("ln_out", x), "head")


def _channel_mix(mix: "_Mix") -> Op:
    keys = mix.linear("key", mix.shifted("k"), mix.net.config.count("intermediate_size"))
    values = mix.linear("value", maths.square(maths.maximum(keys, 0)), mix.x.width)
    if mix.prefix == "x_":
        return values
    return sigmoid(mix.linear("receptance", mix.shifted("r"), values.width)) * values


def _attend(mix: "_Mix", r: Op, k: Op, v: Op, decays: Op) -> Op:
    past = LinearAttention(r, k, v, decays, k.width // mix.head_size, reads_first=True)
    return mix.head_norm(past + mix.bonus("time_faaaa", r, k, v))


class _Mix:
    """A layer's time mix or channel mix, which sees a token's row and that of the one before.

    `prefix` starts the names of the vectors that blend the two rows.
    """

    def __init__(self, net: ModelBuilder, name: str, prefix: str, x: Op) -> None:
        self.net, self.name, self.prefix = net, name, prefix
        self.x, self.before = x, TokenShift(x)
        self.width = net.config.count("attention_hidden_size", x.width)

    @property
    def head_size(self) -> int:
        size = self.net.config.count("head_size")
        if self.width % size or size > MAX_HEAD_SIZE:
            raise invalid("head_size", size, f"a divisor of {self.width}, up to {MAX_HEAD_SIZE}")
        return size

    def vector(self, name: str, like: Op) -> Vector:
        return self.net.weights.vector(f"{self.name}.{name}", like.width)

    def shifted(self, role: str) -> Op:
        share = self.vector(self.prefix + role, self.x)
        if self.prefix == "time_mix_":  # these are the present token's shares
            share = np.float32(1) - share
        return lerp(self.x, self.before, share)

    def linear(self, name: str, x: Op, width: int) -> Op:
        return self.net.linear(f"{self.name}.{name}", x, width)

    def project(self, name: str, x: Op | None = None) -> Op:
        return self.linear(name, x or self.shifted(name[0]), self.width)

    def low_rank(self, name: str, x: Op, width: int, bias: str = "") -> Op:
        matrix = self.net.weights.matrix(f"{self.name}.{name}", width, x.width)
        y = Linear(x, matrix, keeps_floats=True)
        return replace(y, bias=self.vector(bias, y)) if bias else y

    def bonus(self, name: str, r: Op, k: Op, v: Op) -> Op:
        """What a token reads of its own value."""
        return maths.mean(r * k * (self.vector(name, k) * self.head_size), self.head_size) * v

    def head_norm(self, y: Op) -> Op:
        epsilon = self.net.config.number("group_norm_epsilon", 64e-5)
        normed = maths.standardize(y, epsilon, self.head_size)
        return normed * self.vector("ln_x.weight", y) + self.vector("ln_x.bias", y)
