"""Several models within one memory budget: which are loaded, and who is using them."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, Self, TypeVar

from treadle.errors import TreadleError
from treadle.llm import LLM
from treadle.server.errors import ApiError
from treadle.server.models.hosted import HostedModel
from treadle.util.address_space import cap_arenas

_T = TypeVar("_T")
Lease = asyncio.Future[LLM]

_log = logging.getLogger("treadle")


@dataclass(eq=False)
class _Resident:
    """A model that is loaded."""

    model: HostedModel
    share: int  # its bytes of the budget
    leases: set[asyncio.Future[Any]] = field(default_factory=set)
    is_draining: bool = False  # it gives no new lease, as another model waits for its memory
    last_used: float = field(default_factory=monotonic)


class ModelPool:
    """Loads models when requests want them, and unloads those that are idle or in the way.

    A request holds a lease on its model, and no model is unloaded under a lease. Models load one
    at a time, in the order in which they were asked for, and then serve all who have waited. One
    that has to make room takes no new requests, so a busy model cannot starve another.

    Entering it loads the first model. From then on it is for the event loop's thread.
    """

    def __init__(self, models: Sequence[HostedModel], idle_seconds: float = math.inf) -> None:
        self.models, self._idle_seconds = models, idle_seconds
        self.loads: Counter[HostedModel] = Counter()
        self._budget = 0  # which a lone model has no need of
        self._residents: dict[HostedModel, _Resident] = {}
        self._waiting: dict[Lease, HostedModel] = {}  # the oldest first
        self._changed = asyncio.Event()
        self._loader = ThreadPoolExecutor(1, "treadle-load")

    def __enter__(self) -> Self:
        first, *others = self.models
        if others or self._idle_seconds < math.inf:
            cap_arenas(1)  # glibc can trim only its first, and each other keeps tens of megabytes
        if others:
            for model in self.models:
                model.measure()
            self._budget = max(first.free_bytes(), *(model.wanted_bytes for model in self.models))
        share = self._share(first, self._budget)
        first.load(share)
        self._add(first, share)
        return self

    def __exit__(self, *exception: object) -> None:
        self._loader.shutdown()
        for model in self.models:
            if model.llm:
                model.llm.close()

    @property
    def loaded(self) -> dict[HostedModel, LLM]:
        return {model: model.llm for model in self._residents if model.llm}

    @property
    def waiting(self) -> Counter[HostedModel]:
        """How many requests wait for each model to be loaded."""
        return Counter(self._waiting.values())

    @contextmanager
    def lease(self, model: HostedModel) -> Iterator[Lease]:
        """A future of the loaded model, which then stays loaded until the block is left."""
        lease: Lease = asyncio.get_running_loop().create_future()
        self._waiting[lease] = model
        self._grant()
        self._changed.set()
        try:
            yield lease
        finally:
            lease.cancel()
            self._waiting.pop(lease, None)
            self._release(model, lease)

    def keep_until(self, model: HostedModel, end: asyncio.Future[Any]) -> None:
        """Keep a model that is under a lease loaded until a future is done, even past the lease."""
        self._residents[model].leases.add(end)
        end.add_done_callback(partial(self._release, model))

    def _release(self, model: HostedModel, lease: asyncio.Future[Any]) -> None:
        if (resident := self._residents.get(model)) and lease in resident.leases:
            resident.leases.remove(lease)
            resident.last_used = monotonic()
        self._changed.set()

    async def manage(self) -> None:
        """Load and unload, until this is cancelled."""
        while True:
            self._changed.clear()
            idle = [each for each in self._residents.values() if not each.leases]
            oldest = min(idle, key=lambda each: each.last_used, default=None)
            seconds = oldest.last_used + self._idle_seconds - monotonic() if oldest else math.inf
            if oldest and seconds <= 0:
                await self._unload(oldest, "it is idle")
            elif self._waiting:
                await self._bring_in(next(iter(self._waiting.values())))
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds if seconds < math.inf else None):
                        await self._changed.wait()

    async def _bring_in(self, model: HostedModel) -> None:
        """Make room for a model and load it, or tell those who wait for it why that failed."""
        try:
            if self._residents:
                await self._run(model.check)  # before any of them is disturbed
            room = await self._make_room(model)
            if model in self._waiting.values():
                share = self._share(model, room)
                await self._run(model.load, share)
                self._add(model, share)
            return
        except Exception as error:
            is_foreseen = isinstance(error, TreadleError)
            cause = str(error) if is_foreseen else f"{type(error).__name__}; see the server's log"
            _log.error("%s failed to load: %s", model.name, error, exc_info=not is_foreseen)
        for lease in self._take_waiting(model):
            lease.set_exception(ApiError(503, f"{model.name} failed to load: {cause}"))
        await self._run(model.unload)  # only now, as the error's traceback held the memory

    async def _make_room(self, model: HostedModel) -> int:
        """Unload others until a model fits or nobody waits for it. Gives the room in bytes."""
        try:
            while True:
                self._changed.clear()
                unshared = self._budget - sum(each.share for each in self._residents.values())
                room = min(unshared, await self._run(model.free_bytes))  # other programs take some
                victims = self._victims(model.wanted_bytes - room)
                if not victims or model not in self._waiting.values():
                    return room
                for each in victims:
                    if each.leases and not each.is_draining:
                        _log.info("%s waits for %s to finish", model.name, each.model.name)
                self._drain(victims)
                if idle := [each for each in victims if not each.leases]:
                    await self._unload(idle[0], f"{model.name} needs its memory")
                else:
                    await self._changed.wait()
        finally:
            self._drain([])

    def _victims(self, lacking: int) -> list[_Resident]:
        """The models to unload for so many bytes: the idle before the busy, and the old first."""

        def worth(each: _Resident) -> tuple[bool, bool, float]:
            # To stay with one that is draining already is what ends the wait.
            return bool(each.leases), not each.is_draining, each.last_used

        victims = sorted(self._residents.values(), key=worth, reverse=True)
        for each in victims.copy():
            if sum(other.share for other in victims) - each.share >= lacking:
                victims.remove(each)
        return victims

    def _share(self, model: HostedModel, room: int) -> int:
        """What a model wants, and an equal part of what is left once those that fit have theirs."""
        spare = room - model.wanted_bytes
        absent = (each for each in self.models if each is not model and each not in self._residents)
        others = [each.wanted_bytes for each in absent if each.wanted_bytes <= spare]
        return model.wanted_bytes + max(0, spare - sum(others)) // (1 + len(others))

    def _add(self, model: HostedModel, share: int) -> None:
        self._residents[model] = _Resident(model, share)
        self.loads[model] += 1
        self._grant()

    async def _unload(self, resident: _Resident, reason: str) -> None:
        model = resident.model
        del self._residents[model]
        try:
            await self._run(model.unload)
            _log.info("Unloaded %s, as %s", model.name, reason)
        except Exception:  # which must not end all loading
            _log.exception("%s failed to unload", model.name)

    def _drain(self, victims: Sequence[_Resident]) -> None:
        for resident in self._residents.values():
            resident.is_draining = resident in victims
        self._grant()

    def _grant(self) -> None:
        """Give their models to all who can have them now."""
        for model, resident in self._residents.items():
            if model.llm and not resident.is_draining:
                for lease in self._take_waiting(model):
                    resident.leases.add(lease)
                    lease.set_result(model.llm)

    def _take_waiting(self, model: HostedModel) -> list[Lease]:
        leases = [lease for lease, wanted in self._waiting.items() if wanted is model]
        for lease in leases:
            del self._waiting[lease]
        return [lease for lease in leases if not lease.cancelled()]

    async def _run(self, task: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.wrap_future(self._loader.submit(task, *arguments))
