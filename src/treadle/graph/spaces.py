"""Which rows each op has: one for each token or each output, or one for each of their experts."""

from typing import NamedTuple

from treadle.graph.ops import Combine, Exchange, Op, OutputRows, Route, in_order


class Space(NamedTuple):
    is_narrow: bool = False  # only of the tokens whose logits are wanted
    route: Route | None = None

    @property
    def per_token(self) -> int:
        return self.route.chosen if self.route else 1

    def rows(self, tokens: int, outputs: int) -> int:
        return (outputs if self.is_narrow else tokens) * self.per_token


def spaces(result: Op) -> dict[Op, Space]:
    found: dict[Op, Space] = {}
    for op in in_order(result):
        if isinstance(op, Exchange):
            found[op] = Space(op.is_narrow, op.route)
            continue
        is_narrow = isinstance(op, OutputRows) or any(found[x].is_narrow for x in op.inputs)
        routes = (x if isinstance(x, Route) else found[x].route for x in op.inputs)
        found[op] = Space(
            is_narrow, None if isinstance(op, Combine) else next(filter(None, routes), None)
        )
    return found
