"""Mixtures of experts: a router picks a few MLPs for each token."""

from dataclasses import dataclass

import numpy as np

from treadle.graph import maths
from treadle.graph.ops import Combine, ExpertLookup, Linear, Op, Router
from treadle.models.builder import Blocks, split
from treadle.models.config import Config, invalid
from treadle.weights.wrapped import stack_experts

_MAX_EXPERTS = 1024


def expert_count(config: Config) -> int:
    names = ("n_routed_experts", "num_experts", "num_local_experts")
    name = next((name for name in names if config.get(name)), names[-1])
    if (count := config.count(name)) > _MAX_EXPERTS:
        raise invalid(name, count, f"{_MAX_EXPERTS} or less")
    return count


def softmax_route(blocks: Blocks, name: str, x: Op) -> Router:
    scores = _scores(blocks, name, x)
    normalizes = blocks.config.flag("norm_topk_prob", True)
    return Router(scores, _chosen(blocks.config, scores.width), normalizes)


def sigmoid_route(blocks: Blocks, name: str, x: Op) -> Router:
    """Experts are chosen with a bias that balances their load, from the best groups of them."""
    config, scores = blocks.config, maths.sigmoid(_scores(blocks, name, x))
    groups = config.count("n_group", 1)
    if scores.width % groups or (groups > 1 and scores.width < 2 * groups):
        raise invalid("n_group", groups, f"a smaller divisor of {scores.width}")
    kept = min(groups, config.count("topk_group", 1))
    chosen = _chosen(config, scores.width // groups * kept)
    normalizes = config.flag("norm_topk_prob", True)
    bias = blocks.flat(f"{name}.gate.e_score_correction_bias", scores.width)
    return Router(scores, chosen, normalizes, False, bias, groups, kept)


def _scores(blocks: Blocks, name: str, x: Op) -> Op:
    return blocks.linear(f"{name}.gate", x, expert_count(blocks.config), keeps_floats=True)


def _chosen(config: Config, most: int) -> int:
    chosen = config.overrides.experts_per_token or config.count("num_experts_per_tok")
    if chosen > most:
        raise invalid("the number of experts for each token", chosen, f"{most} or less")
    return chosen


@dataclass(frozen=True)
class Experts:
    """A layer's experts, stored one by one or as stacks."""

    blocks: Blocks
    name: str
    router: Router

    def linear(self, part: str, x: Op, width: int) -> Op:
        weights, count, stacked = self.blocks.weights, self.router.experts, f"{self.name}.{part}"
        if stacked in weights:
            matrix = weights.matrix(stacked, count * width, x.width)
        else:
            names = [f"{self.name}.{n}.{part}" for n in range(count)]
            matrix = stack_experts([weights.matrix(f"{n}.weight", width, x.width) for n in names])
            if f"{names[0]}.bias" in weights:
                biases = np.stack([weights.vector(f"{n}.bias", width) for n in names])
                product = Linear(x, matrix, router=self.router)
                return product + ExpertLookup(self.router, biases) if biases.any() else product
        product = Linear(x, matrix, router=self.router)
        if f"{stacked}_bias" not in weights:
            return product
        return product + ExpertLookup(
            self.router, weights.matrix(f"{stacked}_bias", count, width).dequantize()
        )

    def gate_and_up(self, x: Op, width: int) -> list[Op]:
        if f"{self.name}.gate_up_proj" in self.blocks.weights:
            return split(self.linear("gate_up_proj", x, 2 * width), width, width)
        return [self.linear(part, x, width) for part in ("gate_proj", "up_proj")]

    def finish(self, hidden: Op, width: int, scales: Op | None = None) -> Op:
        y = self.linear("down_proj", hidden, width)
        return Combine(y * scales if scales else y, self.router)

    def gated_mlp(self, x: Op, scales: Op | None = None) -> Op:
        gate, up = self.gate_and_up(x, self.blocks.config.count("moe_intermediate_size"))
        return self.finish(self.blocks.activation(gate) * up, x.width, scales)


def feed_forward(blocks: Blocks, name: str, x: Op) -> Op:
    """A gated MLP or, where the layer has a router, a mixture of them beside any shared one."""
    if f"{name}.gate.weight" not in blocks.weights:
        return blocks.gated_mlp(name, x)
    is_balanced = f"{name}.gate.e_score_correction_bias" in blocks.weights
    router = (sigmoid_route if is_balanced else softmax_route)(blocks, name, x)
    mixed = _scaled(blocks.config, Experts(blocks, f"{name}.experts", router).gated_mlp(x))
    if f"{name}.shared_expert.down_proj.weight" not in blocks.weights and not is_balanced:
        return mixed
    shared = blocks.gated_mlp(
        f"{name}.shared_expert", x, blocks.stored_width(f"{name}.shared_expert")
    )
    if is_balanced:
        return mixed + shared
    opening = maths.sigmoid(blocks.linear(f"{name}.shared_expert_gate", x, 1, keeps_floats=True))
    return mixed + shared * maths.repeat(opening, x.width)


def _scaled(config: Config, mixed: Op) -> Op:
    factor = config.number("routed_scaling_factor", 1)
    return mixed if factor == 1 else mixed * factor
