"""A model: its graph's named parts and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, pairwise

from treadle.graph.ops import Concat, Embed, Linear, Op, in_order
from treadle.graph.passes import Rule, rewritten


@dataclass(frozen=True)
class Model:
    """What a model definition returns. Code that needs a part of a model asks for it by name.

    Every model has the outputs "logits" and "hidden", which is the final norm's result.
    """

    embedding: Embed  # of the tokens
    blocks: Sequence[Op]  # the residual stream after each block, such as an attention or an MLP
    head: Linear
    vocabulary: int  # how many token ids there are
    outputs: Mapping[str, Op]
    layer_inputs: Sequence[Op] = ()  # the residual stream before each layer, and after the last

    @property
    def logits(self) -> Op:
        return self.outputs["logits"]

    @property
    def linears(self) -> list[Linear]:
        """The matmuls that the logits depend on, the head among them."""
        return [op for op in in_order(self.logits) if isinstance(op, Linear)]

    def with_outputs(self, **outputs: Op) -> "Model":
        return replace(self, outputs={**self.outputs, **outputs})

    def select(self, *names: str) -> tuple[Op, dict[str, slice]]:
        """One op for a back end to run, with these outputs side by side, and each one's columns."""
        chosen = [self.outputs[name] for name in names]
        edges = pairwise(accumulate((op.width for op in chosen), initial=0))
        columns = {name: slice(*pair) for name, pair in zip(names, edges, strict=True)}
        return reduce(Concat, chosen), columns

    def rewrite(self, rule: Rule) -> "Model":
        """The model after a pass. The rule may add to the embedding and the head, as LoRA does."""
        parts: dict[Op, Op] = {}

        def noting_parts(op: Op, old: Op) -> Op:
            result = rule(op, old)
            parts[old] = result if type(result) is type(op) else op
            return result

        new = rewritten(noting_parts, *self.outputs.values(), self.head)
        embedding, head = parts[self.embedding], parts[self.head]
        assert isinstance(embedding, Embed) and isinstance(head, Linear)
        outputs = {name: new[op] for name, op in self.outputs.items()}
        blocks, inputs = ([new[op] for op in each] for each in (self.blocks, self.layer_inputs))
        return Model(embedding, blocks, head, self.vocabulary, outputs, inputs)


def ops_by_block(ends: Sequence[Op], result: Op) -> list[list[Op]]:
    """The ops of each block, given the blocks' ends; and then the rest of the result's."""
    blocks: list[list[Op]] = [[]]
    for op in in_order(*ends, result):
        blocks[-1].append(op)
        if op in ends:
            blocks.append([])
    return blocks
