"""Mixtures of experts (MoE): a router picks the top-k of a layer's MLPs for each token."""

from dataclasses import dataclass

import numpy as np

from treadle.graph import maths
from treadle.graph.ops import Combine, ExpertLookup, Linear, Op, Router
from treadle.models.builder import ModelBuilder, split
from treadle.models.config import Config, invalid
from treadle.weights.wrapped import stack_experts

_MAX_EXPERTS = 1024


def _scores(net: ModelBuilder, name: str, x: Op) -> Op:
    names = ("n_routed_experts", "num_experts", "num_local_experts")
    setting = next((each for each in names if net.config.get(each)), names[-1])
    if (count := net.config.count(setting)) > _MAX_EXPERTS:
        raise invalid(setting, count, f"{_MAX_EXPERTS} or less")
    return net.linear(f"{name}.gate", x, count, keeps_floats=True)


def softmax_router(net: ModelBuilder, name: str, x: Op) -> Router:
    """The usual router, which takes the top-k of a softmax."""
    scores = _scores(net, name, x)
    normalizes = net.config.flag("norm_topk_prob", True)
    return Router(scores, _top_k(net.config, scores.width), normalizes)


def sigmoid_router(net: ModelBuilder, name: str, x: Op) -> Router:
    """DeepSeek's router, with a bias that balances the load, and groups of experts."""
    config, scores = net.config, maths.sigmoid(_scores(net, name, x))
    groups = config.count("n_group", 1)
    if scores.width % groups or (groups > 1 and scores.width < 2 * groups):
        raise invalid("n_group", groups, f"a smaller divisor of {scores.width}")
    kept = min(groups, config.count("topk_group", 1))
    top_k = _top_k(config, scores.width // groups * kept)
    normalizes = config.flag("norm_topk_prob", True)
    bias = net.flat(f"{name}.gate.e_score_correction_bias", scores.width)
    return Router(scores, top_k, normalizes, False, bias, groups, kept)


def _top_k(config: Config, most: int) -> int:
    top_k = config.overrides.experts_per_token or config.count("num_experts_per_tok")
    if top_k > most:
        raise invalid("the number of experts for each token", top_k, f"{most} or less")
    return top_k


@dataclass(frozen=True)
class Experts:
    """A layer's experts, stored one by one or as stacks."""

    net: ModelBuilder
    name: str
    router: Router

    def linear(self, part: str, x: Op, width: int) -> Op:
        weights, count, stacked = self.net.weights, self.router.experts, f"{self.name}.{part}"
        names = [f"{self.name}.{n}.{part}" for n in range(count)]
        if stacked in weights:
            matrix = weights.matrix(stacked, count * width, x.width)
        else:
            matrix = stack_experts([weights.matrix(f"{n}.weight", width, x.width) for n in names])
        y = Linear(x, matrix, router=self.router)
        if stacked not in weights and f"{names[0]}.bias" in weights:
            biases = np.stack([weights.vector(f"{n}.bias", width) for n in names])
            return y + ExpertLookup(self.router, biases) if biases.any() else y
        if f"{stacked}_bias" in weights:
            biases = weights.matrix(f"{stacked}_bias", count, width).dequantize()
            return y + ExpertLookup(self.router, biases)
        return y

    def gate_and_up(self, x: Op, width: int) -> list[Op]:
        if f"{self.name}.gate_up_proj" in self.net.weights:
            return split(self.linear("gate_up_proj", x, 2 * width), width, width)
        return [self.linear(part, x, width) for part in ("gate_proj", "up_proj")]

    def finish(self, hidden: Op, width: int, scales: Op | None = None) -> Op:
        """The down projection, and then each token's weighted sum over its experts."""
        y = self.linear("down_proj", hidden, width)
        return Combine(y * scales if scales else y, self.router)

    def gated_mlp(self, x: Op, scales: Op | None = None) -> Op:
        gate, up = self.gate_and_up(x, self.net.config.count("moe_intermediate_size"))
        return self.finish(self.net.activation(gate) * up, x.width, scales)


def feed_forward(net: ModelBuilder, name: str, x: Op) -> Op:
    """A gated MLP or, where the layer has a router, a MoE beside any shared expert."""
    if f"{name}.gate.weight" not in net.weights:
        return net.gated_mlp(name, x)
    is_balanced = f"{name}.gate.e_score_correction_bias" in net.weights
    router = (sigmoid_router if is_balanced else softmax_router)(net, name, x)
    mixed = Experts(net, f"{name}.experts", router).gated_mlp(x)
    if (factor := net.config.number("routed_scaling_factor", 1)) != 1:
        mixed = mixed * factor
    if f"{name}.shared_expert.down_proj.weight" not in net.weights and not is_balanced:
        return mixed
    shared = net.gated_mlp(f"{name}.shared_expert", x, net.stored_width(f"{name}.shared_expert"))
    if is_balanced:
        return mixed + shared
    gate = maths.sigmoid(net.linear(f"{name}.shared_expert_gate", x, 1, keeps_floats=True))
    return mixed + shared * maths.repeat(gate, x.width)
