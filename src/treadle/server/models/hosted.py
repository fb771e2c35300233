"""A model that the server was given: how much memory it wants, and loading it within a share."""

import logging
from bisect import bisect_left
from dataclasses import asdict
from pathlib import Path
from time import monotonic

from treadle.backends import PAGE
from treadle.llm import LLM
from treadle.load.devices import devices_for, is_divided
from treadle.load.plan import LoadPlan
from treadle.models.pooling import Task
from treadle.options import LoadOptions
from treadle.util.machine import return_freed_memory

_log = logging.getLogger("treadle")


class HostedModel:
    """A model that can be loaded and unloaded any number of times. Its methods may be slow.

    `wanted_bytes` holds its weights, and a cache for one sequence of the length that it would have
    alone. It never gets less, so that no model's context is cut short for the sake of another.
    """

    def __init__(self, name: str, source: str | Path, options: LoadOptions) -> None:
        self.name, self._source, self._options = name, source, options
        self.length = self.wanted_bytes = 0
        self.task: Task = "generate"  # known once it has been measured or loaded
        self.llm: LLM | None = None

    def measure(self) -> None:
        """Find its length and `wanted_bytes` from its headers, while no model is loaded."""
        _log.info("Reading %s", self.name)
        plan = LoadPlan(self._source, self._options)
        plan.check_fit()
        self.length, self.task = plan.resources.length, plan.task
        # Bytes on different devices cannot stand in for each other, so such models take turns.
        self.wanted_bytes = plan.free_bytes if is_divided(self._options) else _wanted_bytes(plan)
        _log.debug("%s wants %.2f GB", self.name, self.wanted_bytes / 1e9)

    def check(self) -> None:
        """Refuse it if its headers can no longer be read."""
        LoadPlan(self._source, self._options)

    def free_bytes(self) -> int:
        """The memory that its devices have free now, up to --memory."""
        return sum(device.free_bytes for device in devices_for(self._options))

    def load(self, share: int | None) -> None:
        """Load it within so many bytes, or else within what is free."""
        _log.info("Loading %s", self.name)
        keywords, start = asdict(self._options), monotonic()
        if share and not is_divided(self._options):
            keywords["memory"] = share / 1e9
            _log.debug("%s may use %.2f GB", self.name, share / 1e9)
        llm = LLM(self._source, **keywords)
        try:
            llm.warmup()
            # Refuse a faulty template now, and not in each chat.
            if self._options.chat_template and llm.task == "generate":
                llm.tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
        except BaseException:
            llm.close()
            raise
        self.llm, self.length, self.task = llm, llm.length, llm.task
        _log.info("Loaded %s in %.1f s, for %d tokens", self.name, monotonic() - start, self.length)

    def unload(self) -> None:
        """Return its memory, or what a failed load has left."""
        if self.llm:
            self.llm.close()
        self.llm = None
        return_freed_memory()


def _wanted_bytes(plan: LoadPlan) -> int:
    """The least memory in which a model on one device gets the length that this plan gives it."""
    [share], sizing = plan.device_map.shares, plan.device_map.sizing

    def is_enough(free: int) -> bool:
        *_, pages = sizing.counts([(share.footprint, free)])
        return not pages or pages * PAGE >= plan.resources.length

    own = bisect_left(range(share.device.free_bytes), True, share.needed_bytes, key=is_enough)
    return own + plan.needed_bytes - share.needed_bytes  # and any draft model's
