"""The parts that architectures are composed of, named as in Hugging Face checkpoints."""

from dataclasses import dataclass
from functools import reduce
from itertools import count, takewhile
from operator import add

from treadle.graph import maths
from treadle.graph.ops import Attention, Embed, Linear, Op, Rope
from treadle.models.config import Config, invalid
from treadle.weights import Weights

MAX_HEAD_SIZE = 512


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    size: int

    @classmethod
    def from_config(cls, config: Config) -> "Heads":
        queries = config.count("num_attention_heads")
        kv = config.count("num_key_value_heads", queries)
        size = config.count("head_dim", config.count("hidden_size") // queries)
        if queries % kv:
            raise invalid("num_key_value_heads", kv, f"a divisor of {queries}")
        if size > MAX_HEAD_SIZE:
            raise invalid("head_dim", size, f"{MAX_HEAD_SIZE} or less")
        return cls(queries, kv, size)


@dataclass(frozen=True)
class Blocks:
    config: Config
    weights: Weights

    def embedding(self, name: str) -> Embed:
        shape = self.config.count("vocab_size"), self.config.count("hidden_size")
        return Embed(self.weights.matrix(f"{name}.weight", *shape))

    def linear(self, name: str, x: Op, width: int, biased: bool = False) -> Op:
        biased = biased or f"{name}.bias" in self.weights
        bias = self.weights.vector(f"{name}.bias", width) if biased else None
        return Linear(x, self.weights.matrix(f"{name}.weight", width, x.width), bias)

    def rms_norm(self, name: str, x: Op) -> Op:
        weight = self.weights.vector(f"{name}.weight", x.width)
        return maths.rms_norm(x, self.config.number("rms_norm_eps", 1e-6)) * weight

    def layer_norm(self, name: str, x: Op) -> Op:
        weight, bias = (
            self.weights.vector(f"{name}.{part}", x.width) for part in ("weight", "bias")
        )
        return maths.standardize(x, self.config.number("layer_norm_epsilon", 1e-5)) * weight + bias

    def attention(self, name: str, x: Op, heads: Heads, rope: Rope) -> Op:
        biased = self.config.flag("attention_bias", False)
        queries = self.linear(f"{name}.q_proj", x, heads.queries * heads.size, biased)
        keys = self.linear(f"{name}.k_proj", x, heads.kv * heads.size, biased)
        values = self.linear(f"{name}.v_proj", x, heads.kv * heads.size, biased)
        mixed = Attention(queries, keys, values, heads.size, rope)
        return self.linear(f"{name}.o_proj", mixed, x.width, biased)

    def gated_mlp(self, name: str, x: Op) -> Op:
        self.config.require("hidden_act", "silu", "swish")
        width, biased = self.config.count("intermediate_size"), self.config.flag("mlp_bias", False)
        slices = self._slices(f"{name}.up_proj", width)
        return reduce(add, (self._mlp(name, x, *each, biased) for each in slices))

    def _slices(self, name: str, width: int) -> list[tuple[str, int]]:
        """A very wide MLP may be stored as several narrower ones: their suffixes and widths."""
        suffixes = takewhile(
            lambda s: f"{name}{s}.weight" in self.weights, map(".slice.{}".format, count())
        )
        slices = [(suffix, self.weights.shape(f"{name}{suffix}.weight")[0]) for suffix in suffixes]
        if slices and sum(size for _, size in slices) < width:
            self.weights.shape(f"{name}.slice.{len(slices)}.weight")  # names the missing one
        return slices or [("", width)]

    def _mlp(self, name: str, x: Op, suffix: str, width: int, biased: bool) -> Op:
        gate = self.linear(f"{name}.gate_proj{suffix}", x, width, biased)
        up = self.linear(f"{name}.up_proj{suffix}", x, width, biased)
        hidden = maths.silu(gate) * up
        return self.linear(f"{name}.down_proj{suffix}", hidden, x.width, biased and not suffix)

    def head(self, name: str, x: Op, embedding: Embed) -> Op:
        if not self.config.flag("tie_word_embeddings", False):
            return self.linear(name, x, embedding.table.shape[0])
        self.weights.unused.discard(f"{name}.weight")  # some tied checkpoints store a copy
        return Linear(x, embedding.table)
