"""Sampling on the GPU, each row by its own spec: the kernels' memory, uploads and results."""

from collections.abc import Sequence
from struct import Struct

import numpy as np
import torch
from triton import next_power_of_2

from treadle.backends.base import MAX_ALTERNATIVES, Outcome, SampleSpec, ScoredToken
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kernels import sampling
from treadle.backends.cuda.kernels.common import strided
from treadle.backends.edits import MAX_EDIT_BYTES, MAX_EDITS, Edit, Scale, Shift
from treadle.backends.packing import round_up

_SPEC, _EDIT = Struct("5iI4f"), Struct("2if")  # the cells of `sampling.Spec`, and an edit's first
_ROW_BYTES = _SPEC.size + MAX_EDIT_BYTES + MAX_EDITS * (_EDIT.size + 4)  # masks are padded to cells
_GROUP: int = sampling.GROUP.value
_PART, _TILE = 16, 64  # groups for a program of `summarize`, and that `pick` reads at once
_LEAST_GROUPS = 1024  # so that most vocabularies share one kernel


def _groups(width: int) -> int:
    """How many groups a row's scratch has: those of whole programs of `summarize`."""
    return round_up(width, _PART * _GROUP) // _GROUP


def sampler_bytes(outputs: int, width: int) -> int:
    """The GPU memory that a sampler of such logits takes."""
    return outputs * (_ROW_BYTES + 4 * _groups(width) * (_GROUP + len(sampling.Scratch._fields)))


class CudaSampler:
    """Samples from a program's logits. A step calls `upload`, `launch`, `send_back` and `collect`.

    It keeps nothing of a sequence between steps, so forks and rewinds need no care.
    """

    def __init__(self, device: CudaDevice, logits: torch.Tensor, sampled: torch.Tensor) -> None:
        """Each row's token also goes to `sampled`, on the GPU, where the step ahead reads it."""
        self._device, self._logits, self._sampled = device, logits, sampled
        outputs, self._groups = len(sampled), _groups(logits.shape[1])
        self._cells = device.zeros(outputs * _ROW_BYTES // 4, dtype=torch.int32)
        self._staging = device.pinned(len(self._cells), dtype=torch.int32)
        self._staged = self._staging.numpy()
        self._staged_bytes = self._staged.data.cast("B")
        edited = device.zeros(outputs, self._groups * _GROUP)
        notes = device.zeros(5, outputs, self._groups)
        listed = device.zeros(outputs, self._groups, dtype=torch.int32)
        self._scratch = sampling.Scratch(*map(strided, [edited, *notes, listed]))
        # The kernel writes these straight to the host's memory, which saves a copy.
        tokens = device.pinned(outputs, 1 + MAX_ALTERNATIVES, dtype=torch.int32)
        logprobs = device.pinned(*tokens.shape, dtype=torch.float32)
        self._results = sampling.Results(strided(tokens), strided(logprobs))
        self._tokens, self._logprobs = tokens.numpy(), logprobs.numpy()
        self._arrival = device.event()
        self._specs: Sequence[SampleSpec | None] = ()

    def upload(self, specs: Sequence[SampleSpec | None], outputs: int) -> None:
        """Queue the copy of the first rows' specs. The rest of the `outputs` are skipped."""
        self._specs, end = specs, outputs * sampling.SPEC_CELLS.value
        self._staged[:end] = 0
        for row, spec in enumerate(specs):
            if spec is None:
                continue
            start = end
            for edit in spec.edits:
                end = self._stage(edit, end)
            _SPEC.pack_into(
                self._staged_bytes,
                row * _SPEC.size,
                spec.vocabulary,
                spec.top_k,
                -1 if spec.alternatives is None else spec.alternatives,
                start,
                end,
                spec.key,
                spec.inverse_temperature,
                spec.late_inverse_temperature,
                spec.top_p,
                spec.min_p,
            )
        self._cells[:end].copy_(self._staging[:end], non_blocking=True)

    def _stage(self, edit: Edit, start: int) -> int:
        """Write an edit from this cell on. Gives the cell after it."""
        content, size = start + _EDIT.size // 4, round_up(edit.nbytes, 4) // 4
        if isinstance(edit, Shift):
            kind, amounts = sampling.SHIFT, content + len(edit.tokens)
            self._staged[content:amounts] = edit.tokens
            self._staged[amounts : content + size].view(np.float32)[:] = edit.amounts
        else:
            kind = sampling.SCALE if isinstance(edit, Scale) else sampling.ALLOW
            self._staged_bytes[4 * content : 4 * content + edit.nbytes] = edit.mask
        penalty = edit.penalty if isinstance(edit, Scale) else 1
        _EDIT.pack_into(self._staged_bytes, 4 * start, kind.value, size, penalty)
        return content + size

    def launch(self, shape: StepShape) -> None:
        """Launch both kernels. Neither they nor their grids depend on the specs."""
        launch, logits = self._device.launch, strided(self._logits)
        launch(
            sampling.summarize,
            (self._groups // _PART, shape.outputs),
            logits,
            self._logits.shape[1],
            self._cells,
            self._scratch,
            GROUPS=_PART,
            num_warps=8,
        )
        launch(
            sampling.pick,
            (shape.outputs,),
            logits,
            self._cells,
            self._scratch,
            self._sampled,
            self._results,
            GROUPS=max(next_power_of_2(self._groups), _LEAST_GROUPS),
            TILE=_TILE,
            num_warps=16,
            maxnreg=128,  # unasked, ptxas spills to use fewer
        )

    def send_back(self) -> None:
        """Mark the place in the GPU's queue that `collect` waits for."""
        self._arrival.record()

    def collect(self) -> list[Outcome]:
        """Wait for an outcome for each spec. If one is None, no later step may have been queued."""
        self._arrival.synchronize()
        outcomes: list[Outcome] = [*self.tokens()]
        for row, spec in enumerate(self._specs):
            if spec is None:
                outcomes[row] = self._logits[row].cpu().numpy()
            elif spec.alternatives is not None and self._tokens[row, 0] >= 0:
                token, *others = self._tokens[row, : 1 + spec.alternatives].tolist()
                logprob, *theirs = self._logprobs[row, : 1 + spec.alternatives].tolist()
                top = [pair for pair in zip(others, theirs, strict=True) if pair[1] > -np.inf]
                outcomes[row] = ScoredToken(token, logprob, top)
        return outcomes

    def tokens(self) -> list[int]:
        """The bare tokens of the outcomes that were last collected."""
        tokens: list[int] = self._tokens[: len(self._specs), 0].tolist()
        return tokens
