"""A model's graph under the load options, from its headers."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.backends.kv_cache import window_of
from treadle.errors import TreadleError
from treadle.formats import Checkpoint, open_checkpoint
from treadle.formats.hub import locate
from treadle.formats.identity import Identity
from treadle.formats.lora.adapters import with_adapters
from treadle.graph import ops
from treadle.graph.passes import map_matrices, with_cache_bits
from treadle.load.quantization import quantized
from treadle.models import build_graph
from treadle.models.config import Config, Overrides
from treadle.models.rope import with_usual_length
from treadle.options import LoadOptions, adapters_of, cache_bits_of
from treadle.util.stamps import Sources
from treadle.weights import StoredMatrix
from treadle.weights.rounding import QUANTS

if TYPE_CHECKING:
    from treadle.text import Tokenizer

ModelSource = str | Path | Checkpoint

_NO_TOKENIZER = (
    "the model has no tokenizer; put its tokenizer.json or tokenizer.model in its folder, name one "
    "with --tokenizer, or pass token ids"
)


class ModelDescription:
    def __init__(self, model: ModelSource | None, options: LoadOptions) -> None:
        if not isinstance(model, ModelSource):
            raise TreadleError("no model was given; name a hub id, folder or file, as with -m")
        self.options = options
        self.path: Path | None = None
        self.sources = Sources()
        if not isinstance(model, Checkpoint):
            self.path = locate(model)
            with self.sources.recording():
                model = open_checkpoint(self.path)
        self.checkpoint, self.identity = model, Identity(model.stored)
        for span in self.checkpoint.weights.spans:
            span.is_direct = options.fast_safetensors
        overrides = Overrides(
            options.length, options.rope_scale, options.rope_alpha, options.experts_per_token
        )
        self.config = with_usual_length(Config(self.checkpoint.config, overrides))
        self.graph = build_graph(self.config, self.checkpoint.weights)
        adapters, build = adapters_of(options.lora), partial(build_graph, self.config)
        with self.sources.recording():
            self.graph, prints = with_adapters(self.graph, model, [*adapters.values()], build)
        self.adapter_names, self.adapter_prints = list(adapters), ["", *prints]
        if options.quant:
            self.graph = _quantize(self.graph, *QUANTS[options.quant])
        self.graph = with_cache_bits(self.graph, cache_bits_of(options.cache_bits))

    @property
    def settings(self) -> list[Any]:
        """All besides the weights and the device that the content of a page or state depends on."""
        ropes = dict.fromkeys(layer.rope for layer in ops.attention_layers(self.graph))
        return [
            self.options.quant,
            cache_bits_of(self.options.cache_bits),
            self.checkpoint.config,
            [[*rope.frequencies.tolist(), rope.magnitude] for rope in ropes],
            window_of(self.graph),
            self.options.experts_per_token,
            self.checkpoint.quantization,
        ]

    @property
    def products(self) -> list[StoredMatrix]:
        """The matrices that tokens are multiplied by; the head is the last."""
        return [op.matrix for op in ops.in_order(self.graph) if isinstance(op, ops.Linear)]

    def bytes_read(self, tokens: int) -> int:
        """Of stored weights, by a step of so many tokens that choose any experts evenly."""

        def unused(op: ops.Linear) -> float:
            return (1 - op.router.top_k / op.experts) ** tokens if op.router else 0

        linears = [op for op in ops.in_order(self.graph) if isinstance(op, ops.Linear)]
        return sum(round(op.matrix.nbytes * (1 - unused(op))) for op in linears)

    def load_tokenizer(self) -> "tuple[Tokenizer | None, str]":
        """The tokenizer, or why there is none. Token ids work without it."""
        source, named = self.checkpoint.vocabulary, self.options.tokenizer
        is_rwkv = self.config.get("model_type").startswith("rwkv")
        from treadle.text.tokenizers.auto import UnavailableError, choose_tokenizer

        try:
            with self.sources.recording():
                return choose_tokenizer(source, named, self.graph.width, is_rwkv), _NO_TOKENIZER
        except UnavailableError as error:
            return None, str(error)


def _quantize(graph: ops.Op, layer_bits: int, head_bits: int) -> ops.Op:
    linears = [op for op in ops.in_order(graph) if isinstance(op, ops.Linear)]
    # A dense product with fewer outputs than inputs suffers most, so it gets a bit more.
    layers = {
        op.matrix: min(8, layer_bits + (op.width < op.x.width and not op.router))
        for op in linears[:-1]
    }
    keeps_floats = {op.matrix for op in linears if op.keeps_floats}
    tables = [op for op in ops.in_order(graph) if isinstance(op, ops.Embed)]
    keeps_floats |= {op.table for op in tables if op.by == "adapters"}  # masks must stay exact

    def change(matrix: StoredMatrix) -> StoredMatrix:
        bits = layers.get(matrix, head_bits)
        return matrix if matrix in keeps_floats else quantized(matrix, bits)

    return map_matrices(graph, change)
