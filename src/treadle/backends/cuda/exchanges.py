"""A GPU's part in an exchange: over NCCL, or by way of the host's memory."""

import torch

from treadle.backends.cuda.kernels.activations import HALF_UNIT
from treadle.backends.link import Link
from treadle.backends.torch_link import NcclLink
from treadle.graph.ops import Exchange


def exchange(
    op: Exchange,
    link: Link,
    rows: int,
    piece: torch.Tensor | None,
    out: torch.Tensor,
    places: torch.Tensor | None,
) -> None:
    """`places` has the row of each token's each expert, as every GPU has an order of its own."""
    source = out[:, :0] if piece is None or not op.piece else piece[:, : op.piece.width]
    for some in link.rounds(op, rows):
        order = some if places is None else places[some].long()
        sent = source[order]
        sent = sent.float() * HALF_UNIT.value if sent.dtype == torch.half else sent
        shape = len(sent), op.width * op.receives
        if isinstance(link, NcclLink):
            link.exchange_tensors(op, sent, result := sent.new_empty(shape))
        else:
            result = torch.empty(shape, dtype=torch.float32, pin_memory=out.is_cuda)
            link.exchange(op, sent.cpu().numpy(), result.numpy())
        if op.receives:
            out[order, : op.width] = result.to(out.device, non_blocking=True)
