"""What loading a model will take, worked out from its headers."""

import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from treadle import machine
from treadle.backends import PAGE, Backend, Resources, backend_for
from treadle.backends.base import pages_for, window_of
from treadle.engine.speculation import MOST_DRAFTING_JOBS
from treadle.errors import TreadleError
from treadle.formats import Checkpoint, open_checkpoint
from treadle.formats.hub import locate
from treadle.formats.lora import with_adapters
from treadle.graph import ops
from treadle.graph.passes import map_matrices, with_cache_bits
from treadle.models import build_graph
from treadle.models.config import Config, Overrides
from treadle.models.rope import with_usual_length
from treadle.options import LEAST_STATES, LoadOptions, adapters_of, cache_bits_of
from treadle.weights import StoredMatrix
from treadle.weights.rounding import QUANTS, quantized

if TYPE_CHECKING:
    from treadle.text import Tokenizer

Model = str | Path | Checkpoint

_RESERVE = 100_000_000  # bytes for the tokenizer, the kernels and reading
_CACHE_SHARE = 0.8  # of the memory left, for a cache whose size was not given
_PREFIX_SHARE = 0.25
_DRAFT_TOKENS, _DRAFT_STATES = 16_384, 32
_NO_TOKENIZER = (
    "the model has no tokenizer; put its tokenizer.json or tokenizer.model in its folder, name one "
    "with --tokenizer, or pass token ids"
)


class _Demand(NamedTuple):
    size: int  # in bytes; 0 if the model has no use for it
    least: int
    useful: int


def _shared_out(spare: int, demands: Sequence[_Demand]) -> list[int]:
    """How many of each. One after the other, they may take an equal share of what is left."""
    counts = []
    for index, (size, least, useful) in enumerate(demands):
        takers = sum(demand.size > 0 for demand in demands[index:])
        counts.append(max(least, min(spare // takers // size, useful)) if size else 0)
        spare -= counts[-1] * size
    return counts


class Plan:
    def __init__(self, model: Model | None, options: LoadOptions) -> None:
        if not isinstance(model, Model):
            raise TreadleError("no model was given; name a hub id, folder or file, as with -m")
        self.options = options
        self.checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(locate(model))
        for span in self.checkpoint.weights.spans:
            span.is_direct = options.fast_safetensors
        overrides = Overrides(
            options.length, options.rope_scale, options.rope_alpha, options.experts_per_token
        )
        self.config = with_usual_length(Config(self.checkpoint.config, overrides))
        self.graph = build_graph(self.config, self.checkpoint.weights)
        adapters, build = adapters_of(options.lora), partial(build_graph, self.config)
        self.graph, prints = with_adapters(self.graph, self.checkpoint, [*adapters.values()], build)
        self.adapter_names, self.adapter_prints = list(adapters), ["", *prints]
        if options.quant:
            self.graph = _quantize(self.graph, *QUANTS[options.quant])
        self.graph = with_cache_bits(self.graph, cache_bits_of(options.cache_bits))
        if options.length and options.cache_size and options.cache_size < options.length:
            raise TreadleError(
                f"a cache of {options.cache_size} tokens cannot hold a length of "
                f"{options.length}; raise the one or lower the other"
            )

        self.backend = backend_for(options.device)
        rows = options.chunk_size or self.backend.default_rows // (2 if options.low_mem else 1)
        outputs = min(options.max_batch, rows)
        self.footprint = self.backend.footprint(self.graph, rows, outputs)
        self.free_bytes = self.backend.free_memory()
        fixed = self.footprint.weights + self.footprint.working + _RESERVE
        self.draft = self._draft()
        fixed += self.draft.needed_bytes if self.draft else 0
        demands = self._demands(rows)
        self.needed_bytes: int = fixed + sum(demand.least * demand.size for demand in demands)
        states, windowed, full = _shared_out(int((self.free_bytes - fixed) * _CACHE_SHARE), demands)
        held = options.cache_size or full * PAGE or self.config.length
        state = self.footprint.state
        self.resources = Resources(
            pages=(full, windowed),
            states=1 + states,
            length=min(self.config.length, held),
            rows=rows,
            outputs=min(outputs, states // 2) if state else outputs,  # a step reads one, writes one
            threads=options.threads or machine.usable_cores(),
            graphs=not options.no_graphs,
            flash=not options.no_flash_attn,
        )
        # The host's memory is taken only as it is used, and other programs want it too.
        is_set_aside = options.cache_size or self.backend.is_gpu
        usual = math.inf if is_set_aside else (self.free_bytes - fixed) * _PREFIX_SHARE
        self.prefix_bytes = usual if options.prefix_cache is None else options.prefix_cache * 1e9

    @property
    def drafts_ngrams(self) -> bool:
        return self.options.draft == "ngram" or (
            self.options.draft == "auto" and not self.backend.is_gpu
        )

    def _draft(self) -> "Plan | None":
        """Its precision cannot change the output, so floats are quantized."""
        options = self.options
        if options.draft in (None, "none", "auto", "ngram"):
            return None
        own = LoadOptions(
            device=options.device,
            threads=options.threads,
            quant=options.quant or "q8",
            cache_size=min(MOST_DRAFTING_JOBS * (self.config.length + PAGE), _DRAFT_TOKENS),
            states=_DRAFT_STATES,
            max_batch=MOST_DRAFTING_JOBS,
            draft=None,
        )
        return Plan(options.draft, own)

    def _demands(self, rows: int) -> "list[_Demand]":
        """For states, for pages of a window and for full pages."""
        options, (full, windowed) = self.options, self.footprint.pages
        sequence = pages_for(options.cache_size or self.config.length)
        asked = pages_for(options.cache_size or options.length or 1)
        useful = asked if options.cache_size else options.max_batch * sequence
        # A window may start and end in mid-page, and a shared page is copied before it is written.
        window = min(sequence, pages_for(window_of(self.graph) + rows) + 2)
        return [
            _Demand(
                self.footprint.state,
                options.states or LEAST_STATES,
                options.states or 4 * options.max_batch,
            ),
            _Demand(windowed, window, min(useful, options.max_batch * window)),
            _Demand(full, asked, useful),
        ]

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.free_bytes

    @property
    def state_settings(self) -> str:
        """All besides the checkpoint's weights that the content of a page or state depends on."""
        ropes = dict.fromkeys(layer.rope for layer in ops.attention_layers(self.graph))
        turns = [[*rope.frequencies.tolist(), rope.magnitude] for rope in ropes]
        return json.dumps(
            [
                self.backend.page_format,
                self.options.quant,
                cache_bits_of(self.options.cache_bits),
                self.checkpoint.config,
                turns,
                window_of(self.graph),
                self.options.experts_per_token,
            ]
        )

    @property
    def products(self) -> list[StoredMatrix]:
        """The matrices that tokens are multiplied by; the head is the last."""
        return [op.matrix for op in ops.in_order(self.graph) if isinstance(op, ops.Linear)]

    @property
    def bytes_per_token(self) -> int:
        """Of stored weights, which a decode step has to read."""
        linears = [op for op in ops.in_order(self.graph) if isinstance(op, ops.Linear)]
        return sum(
            op.matrix.nbytes // op.experts * (op.route.chosen if op.route else 1) for op in linears
        )

    def load_tokenizer(self) -> "tuple[Tokenizer | None, str]":
        """The tokenizer, or why there is none. Token ids work without it."""
        source, named = self.checkpoint.vocabulary, self.options.tokenizer
        is_rwkv = self.config.get("model_type").startswith("rwkv")
        from treadle.text.choice import UnavailableError, choose_tokenizer

        try:
            return choose_tokenizer(source, named, self.graph.width, is_rwkv), _NO_TOKENIZER
        except UnavailableError as error:
            return None, str(error)

    def load_backend(self) -> Backend:
        if not self.fits:
            raise TreadleError(
                f"the model needs {self.needed_bytes / 1e9:.1f} GB of memory "
                f"({self.footprint.weights / 1e9:.1f} GB for weights), and "
                f"{self.free_bytes / 1e9:.1f} GB is free; use --quant q4 or a smaller file, or "
                "lower --length or --cache-size"
            )
        return self.backend(self.graph, self.resources)


def _quantize(graph: ops.Op, layer_bits: int, head_bits: int) -> ops.Op:
    linears = [op for op in ops.in_order(graph) if isinstance(op, ops.Linear)]
    # A dense product with fewer outputs than inputs suffers most, so it gets a bit more.
    layers = {
        op.matrix: min(8, layer_bits + (op.width < op.x.width and not op.route))
        for op in linears[:-1]
    }
    delicate = {op.matrix for op in linears if op.delicate}
    tables = [op for op in ops.in_order(graph) if isinstance(op, ops.Embed)]
    delicate |= {op.table for op in tables if op.by == "adapters"}  # masks must stay exact

    def change(matrix: StoredMatrix) -> StoredMatrix:
        bits = layers.get(matrix, head_bits)
        return matrix if matrix in delicate else quantized(matrix, bits)

    return map_matrices(graph, change)
