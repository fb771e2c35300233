"""A model's blocks: the stretches of its graph that each add to the residual stream."""

from treadle.graph.ops import Linear, Op, in_order, matrix_users


def blocks_of(logits: Op) -> list[list[Op]]:
    """Every op, in order. The last block has the head. The stream is each op's first input."""
    stream, x = set(), matrix_users(logits)[-1].inputs[0]
    while x.inputs:
        stream.add(x)
        x = x.inputs[0]
    blocks: list[list[Op]] = [[]]
    for op in in_order(logits):
        blocks[-1].append(op)
        if op in stream and any(isinstance(each, Linear) for each in blocks[-1]):
            blocks.append([])
    return blocks
