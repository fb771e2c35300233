"""Which rows each op has: one for each token or each output, or one for each of their experts."""

from typing import NamedTuple

from treadle.graph.ops import AllGather, Combine, Op, OutputRows, Router, in_order


class RowSpace(NamedTuple):
    """Which rows an op has in a step. With a router, each token has one for each expert."""

    outputs_only: bool = False  # only of the tokens whose logits are wanted
    router: Router | None = None

    @property
    def per_token(self) -> int:
        return self.router.top_k if self.router else 1

    def rows(self, tokens: int, outputs: int) -> int:
        return (outputs if self.outputs_only else tokens) * self.per_token


def spaces(result: Op) -> dict[Op, RowSpace]:
    """Each op's row space, in order. An op with no inputs has a row for every token."""
    found: dict[Op, RowSpace] = {}
    for op in in_order(result):
        if isinstance(op, AllGather):
            found[op] = RowSpace(op.outputs_only, op.router)
            continue
        outputs_only = isinstance(op, OutputRows) or any(found[x].outputs_only for x in op.inputs)
        routers = (x if isinstance(x, Router) else found[x].router for x in op.inputs)
        router = None if isinstance(op, Combine) else next(filter(None, routers), None)
        found[op] = RowSpace(outputs_only, router)
    return found
