"""The path of a load: name, checkpoint, model, devices, placement and memory plan."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from treadle.backends import PAGE, Resources
from treadle.backends.base import Footprint
from treadle.backends.kv_cache import window_of
from treadle.engine.speculative.draft_model import MAX_CONTEXT
from treadle.engine.speculative.speculation import MAX_DRAFTING_JOBS
from treadle.errors import TreadleError
from treadle.graph.draft_head import DraftHead
from treadle.load.description import ModelDescription, ModelSource
from treadle.load.devices import Device, devices_for, is_divided
from treadle.load.draft_head import FoundHead, find_draft_head, prepared
from treadle.load.placement import DeviceMap, Share, Sizing, fixed_bytes
from treadle.load.vision import image_encoder
from treadle.options import USUAL_ADAPTER, LoadOptions
from treadle.util import address_space

_PREFIX_SHARE = 0.25
_DRAFT_STATES = 32
_LENGTH_WITH_HEAD = 0.75  # the share of the length that a head must leave, unless it was asked for


class LoadPlan(ModelDescription):
    """A model with its place on the devices and its memory plan, all worked out from headers.

    `device_map` says what each device holds, and `resources` how many pages and states a back end
    is to allocate. `draft` is the plan of a draft model for speculative decoding, if there is one.
    `head` is the draft head in use, and `head_status` names it, or says why one is not used.
    `vision` encodes images, if the model takes any.
    """

    def __init__(self, model: ModelSource | None, options: LoadOptions) -> None:
        address_space.limit_arenas()
        super().__init__(model, options)
        if self.pooling:
            self.options = options = self._pooling_options()
        if options.length and options.cache_size and options.cache_size < options.length:
            raise TreadleError(
                f"a cache of {options.cache_size} tokens cannot hold a length of "
                f"{options.length}; raise the one or lower the other"
            )

        devices = devices_for(options)
        self.head: DraftHead | None = None
        self.head_status = ""
        found = None
        with self._optional_head():
            found = find_draft_head(self)
        self.draft = None if found else self._draft(devices[0].kind)
        self._draft_bytes = self.draft.needed_bytes if self.draft else 0
        devices[0] = devices[0]._replace(free_bytes=devices[0].free_bytes - self._draft_bytes)

        self.device_map = self._place(devices)
        if found:
            with self._optional_head():
                self._add_head(found)
        shares = self.device_map.shares
        self.backend, self.fits = shares[0].device.backend, self.device_map.fits
        # Drafts follow the clock, and the reference's last bits follow the batch.
        is_cpu = not self.backend.is_gpu and options.device != "reference"
        is_on_by_default = options.draft == "auto" and is_cpu
        self.drafts_ngrams = options.draft == "ngram" or is_on_by_default
        self.footprint = _total([share.footprint for share in shares])
        self.free_bytes = sum(share.device.free_bytes for share in shares) + self._draft_bytes
        self.needed_bytes: int = sum(share.needed_bytes for share in shares) + self._draft_bytes

        self.resources = self._resources(self.device_map)
        self.vision = image_encoder(self.tower, shares[0].device, options) if self.tower else None
        # The host's memory is taken only as it is used, and other programs want it too.
        spare = sum(share.device.free_bytes - fixed_bytes(share.footprint) for share in shares)
        usual = math.inf if options.cache_size or self.backend.is_gpu else spare * _PREFIX_SHARE
        usual = 0 if self.pooling else usual  # a text is seldom embedded twice
        self.prefix_bytes = usual if options.prefix_cache is None else options.prefix_cache * 1e9

    def _pooling_options(self) -> LoadOptions:
        """The options of an embedding model or a reranker, to which --draft does not apply."""
        if self.is_encoder and is_divided(self.options):
            raise TreadleError("an encoder runs on one device; leave out -tp, -gs and --offload")
        if set(self.adapter_names) - {USUAL_ADAPTER}:
            raise TreadleError("only a generative model has a choice of adapters; name none")
        return replace(self.options, draft=None)

    def _place(self, devices: Sequence[Device]) -> DeviceMap:
        options, usual_rows = self.options, devices[0].backend.default_rows
        rows = options.chunk_size or (usual_rows // 2 if options.low_mem else usual_rows)
        vision = self.tower.vision if self.tower else None
        span = vision.processor.tile_tokens if vision and vision.inputs.is_bidirectional else 1
        rows = max(rows, span)
        tokens, self.step_tokens = options.cache_size or options.length or 1, rows
        if self.is_encoder:  # it cannot run a text in chunks
            rows = max(rows, self.config.length)
        if self.pooling and (self.is_encoder or self.pooling.modes != ("lasttoken",)):
            options = replace(options, max_batch=rows)  # each row may be an output
        sizing = Sizing(options, self.config.length, window_of(self.graph), rows, tokens, span)
        if not is_divided(options):
            return DeviceMap([Share.of(devices[0], self.graph, sizing)], sizing)
        from treadle.load.multi_device import place_divided

        return place_divided(self.model, devices, sizing)

    @contextmanager
    def _optional_head(self) -> Iterator[None]:
        """Go on without a head that cannot be used, unless it was asked for."""
        try:
            yield
        except TreadleError as error:
            if self.options.draft != "auto":
                raise
            self.head_status = f"not used: {error}"

    def _add_head(self, found: FoundHead) -> None:
        """Put a draft head beside the model."""
        plain = self.device_map
        if plain.shares[1:]:
            raise TreadleError("a draft head needs the model on one device; use --draft ngram")
        head = prepared(found.head, self)
        graph, heads = head.step_graph(self.model), head.draft_graphs()
        share = Share.of(plain.shares[0].device, graph, plain.sizing, heads)
        with_head = replace(plain, shares=[share])
        lengths = self._resources(with_head).length, self._resources(plain).length
        is_roomy = with_head.fits and lengths[0] >= _LENGTH_WITH_HEAD * lengths[1]
        if not is_roomy and self.options.draft == "auto":
            raise TreadleError("too little memory is free")
        self.head, self.head_status, self.device_map = head, found.kind, with_head

    def _resources(self, device_map: DeviceMap) -> Resources:
        """The memory plan: the pages and states that fit beside the weights."""
        options, shares, sizing = self.options, device_map.shares, device_map.sizing
        states, windowed, full = sizing.counts([(s.footprint, s.device.free_bytes) for s in shares])
        held = options.cache_size or full * PAGE or self.config.length
        return Resources(
            pages=(full, windowed),
            states=1 + states,
            length=min(self.config.length, held),
            rows=sizing.rows,
            # A step reads one state of each sequence, and writes another.
            outputs=min(sizing.outputs, states // 2 or sizing.outputs),
            threads=shares[0].device.threads,
            gpu=shares[0].device.gpu,
            graphs=not options.no_graphs,
            flash=not options.no_flash_attn,
        )

    def _draft(self, device: str) -> "LoadPlan | None":
        """The draft model's plan. Its precision cannot change the output, so it is quantized."""
        options = self.options
        if options.draft in (None, "none", "auto", "mtp", "ngram"):
            return None
        own = LoadOptions(
            device=device,
            threads=options.threads,
            quant=options.quant or "q8",
            cache_size=MAX_DRAFTING_JOBS * min(self.config.length + PAGE, MAX_CONTEXT),
            states=_DRAFT_STATES,
            max_batch=MAX_DRAFTING_JOBS,
            draft=None,
            image_tokens=0,
        )
        draft = LoadPlan(options.draft, own)
        draft.check_generates()
        return draft

    @property
    def state_settings(self) -> str:
        """All besides the checkpoint's weights that the content of a page or state depends on."""
        return json.dumps([self.device_map.page_format, *self.settings])

    def check_fit(self) -> None:
        """Refuse a model that does not fit in memory."""
        if self.fits:
            return
        needed = [share.needed_bytes for share in self.device_map.shares]
        free = [share.device.free_bytes for share in self.device_map.shares]
        needed[0], free[0] = needed[0] + self._draft_bytes, free[0] + self._draft_bytes
        remedy = "use --quant q4 or a smaller file, or lower --length or --cache-size"
        if self.options.memory:
            remedy += "; or raise --memory"
        if self.head:
            remedy += "; or leave the draft head out with --draft auto"
        if self.backend.is_gpu and not self.options.offload:
            remedy += "; or use --offload" + ("" if is_divided(self.options) else " or -gs auto")
        if not self.backend.is_gpu and address_space.free_bytes(self.resources.threads) < needed[0]:
            remedy += "; or raise the limit on reserved memory (ulimit -v or -d, or overcommit)"
        raise TreadleError(
            f"the model needs {_gigabytes(needed)} of memory ({self.footprint.weights / 1e9:.1f} "
            f"GB for weights), and {_gigabytes(free)} is free; {remedy}"
        )


def _gigabytes(sizes: Sequence[int]) -> str:
    return " + ".join(f"{size / 1e9:.{2 if size < 1e9 else 1}f}" for size in sizes) + " GB"


def _total(footprints: Sequence[Footprint]) -> Footprint:
    weights, pages, state, working = zip(*footprints, strict=True)
    by_kind = [sum(each) for each in zip(*pages, strict=True)]
    return Footprint(sum(weights), by_kind, sum(state), sum(working))
