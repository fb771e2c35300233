"""The first half of a load: from a name to a checkpoint, and from that to a model."""

from dataclasses import replace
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
from treadle.graph.model import Model
from treadle.load.quantization import halved_model, quantized_model
from treadle.load.vision import FoundTower, find_tower
from treadle.models import build_model, build_pooled_model, is_encoder
from treadle.models.builder import ModelBuilder
from treadle.models.config import Config, Overrides
from treadle.models.pooling import Pooling, build_pooling, check_task, pooled_config, task_of
from treadle.models.rope import with_usual_length
from treadle.options import LoadOptions, adapters_of, cache_bits_of
from treadle.util.files import as_path, read_text
from treadle.util.stamps import Sources
from treadle.weights.rounding import QUANTS

if TYPE_CHECKING:
    from treadle.text.tokenizer import Tokenizer

ModelSource = str | Path | Checkpoint

# The settings that each value of --pooling overrules.
_POOLINGS: dict[str | None, dict[str, Any]] = {
    "mean": {"task": "embed", "modes": ["mean"]},
    "cls": {"task": "embed", "modes": ["cls"]},
    "last": {"task": "embed", "modes": ["lasttoken"]},
    "rank": {"task": "rerank"},
    "none": {"task": "generate"},
}
_NO_TOKENIZER = (
    "the model has no tokenizer; put its tokenizer.json or tokenizer.model in its folder, name one "
    "with --tokenizer, or pass token ids"
)
_NO_TOWER = (
    "the model takes no images; use a vision model, and if it is a GGUF, put its mmproj file "
    "beside it or name that with --mmproj"
)


class ModelDescription:
    """A model under the load options, made from its files' headers with no device in mind.

    `model` has its named parts and outputs, and `graph` is the op that back ends run. `sources`
    records the files that were read, so that a load can check that none has changed. `tower` is its
    vision tower, and if it has none, `vision_status` says why images are refused.
    Unless its `task` is to generate, `pooling` says what becomes of the graph's rows.
    """

    def __init__(self, model: ModelSource | None, options: LoadOptions) -> None:
        if not isinstance(model, ModelSource):
            raise TreadleError("no model was given; name a hub id, folder or file, as with -m")
        self.options, self.sources = options, Sources()
        self.path: Path | None = None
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
        self.is_encoder, weights = is_encoder(self.config), self.checkpoint.weights
        settings = Config(self.checkpoint.pooling | _POOLINGS.get(options.pooling, {}))
        self.task = task_of(settings, weights, self.is_encoder)
        if self.task != "generate":
            self.config = pooled_config(self.config, settings, self.task, self.is_encoder)
        define = build_model if self.task == "generate" else build_pooled_model
        adapters, build = adapters_of(options.lora), partial(define, self.config)
        built = build(self.checkpoint.weights)
        with self.sources.recording():
            built, prints = with_adapters(built, self.checkpoint, [*adapters.values()], build)
        self.adapter_names, self.adapter_prints = list(adapters), ["", *prints]
        if options.quant:
            built = quantized_model(built, *QUANTS[options.quant])
        self.tower, self.vision_status = self._find_tower(built)
        if self.tower:
            built = self.tower.vision.inputs.added_to(built)
        self.model = self.with_cache_bits(built if self.task == "generate" else halved_model(built))
        self.graph = self.model.logits
        self.pooling: Pooling | None = None
        if self.task != "generate":
            net = ModelBuilder(self.config, weights)
            self.pooling = build_pooling(self.task, net, settings, self.is_encoder, self._token_id)

    def check_generates(self) -> None:
        """Refuse an embedding model or a reranker."""
        check_task(self.task, "generate")

    def _token_id(self, name: str) -> int:
        tokenizer, _ = self.load_tokenizer()
        if not tokenizer or (token := tokenizer.find(name)) is None:
            raise TreadleError(f"the model has no token {name!r} to rank by; use a reranker")
        return token

    def _find_tower(self, model: Model) -> tuple[FoundTower | None, str]:
        """The vision tower, or why there is none. Only one that was named has to work."""
        if self.task != "generate":
            return None, "embedding models and rerankers take only text"
        try:
            with self.sources.recording():
                found = find_tower(self.checkpoint, self.path, model, self.options)
        except TreadleError as error:
            if self.options.mmproj is not None:
                raise
            return None, f"the model takes no images, as its vision tower is of no use: {error}"
        if self.options.image_tokens == 0:
            return None, "images are switched off; load the model without --image-tokens 0"
        return found, "" if found else _NO_TOWER

    def with_cache_bits(self, model: Model) -> Model:
        """A model whose attention layers store their keys and values as the options say."""
        bits = cache_bits_of(self.options.cache_bits)
        return model.rewrite(
            lambda op, _: replace(op, cache_bits=bits) if isinstance(op, ops.Attention) else op
        )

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

    def bytes_read(self, tokens: int) -> int:
        """The bytes of weights read by a step of so many tokens that choose experts evenly."""

        def unused(op: ops.Linear) -> float:
            return (1 - op.router.top_k / op.experts) ** tokens if op.router else 0

        return sum(round(op.matrix.nbytes * (1 - unused(op))) for op in self.model.linears)

    def load_tokenizer(self) -> "tuple[Tokenizer | None, str]":
        """The tokenizer, or why there is none. Token ids work without it."""
        source, named = self.checkpoint.vocabulary, self.options.tokenizer
        is_rwkv = self.config.get("model_type").startswith("rwkv")
        from treadle.text.tokenizers.auto import UnavailableError, choose_tokenizer

        try:
            with self.sources.recording():
                tokenizer = choose_tokenizer(source, named, self.model.vocabulary, is_rwkv)
        except UnavailableError as error:
            return None, str(error)
        if tokenizer and self.options.chat_template is not None:
            tokenizer.use_template(read_text(as_path(self.options.chat_template)))
        return tokenizer, _NO_TOKENIZER
