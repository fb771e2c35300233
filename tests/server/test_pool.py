"""The pool's decisions, with stand-ins for models whose loads take no time."""

import asyncio
import random
from contextlib import ExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest

from treadle.errors import TreadleError
from treadle.server.errors import ApiError
from treadle.server.models.pool import ModelPool


class StandIn:
    def __init__(self, name, wanted_bytes, machine):
        self.name, self.wanted_bytes, self._machine = name, wanted_bytes, machine
        self.llm, self.share, self.users, self.fails_at = None, 0, 0, None

    def measure(self):
        pass

    def check(self):
        if self.fails_at == "check":
            raise TreadleError("its files are gone")

    def free_bytes(self):
        return self._machine.memory - sum(each.share for each in self._machine.models)

    def load(self, share):
        if self.fails_at == "load":
            raise MemoryError
        self.llm, self.share = SimpleNamespace(close=lambda: None), share
        self._machine.events.append(f"+{self.name}")
        if share < self.wanted_bytes or self.free_bytes() < 0:
            self._machine.faults.append(f"{self.name} got {share}")

    def unload(self):
        if self.users:
            self._machine.faults.append(f"{self.name} was in use")
        if self.llm:
            self._machine.events.append(f"-{self.name}")
        self.llm, self.share = None, 0


@asynccontextmanager
async def pooled(memory, idle_seconds=float("inf"), **wanted):
    machine = SimpleNamespace(memory=memory, events=[], faults=[])
    machine.models = [StandIn(name, size, machine) for name, size in wanted.items()]
    with ModelPool(machine.models, idle_seconds) as pool:
        manager = asyncio.create_task(pool.manage())
        async with asyncio.timeout(100):
            yield pool, machine, *machine.models
        assert not manager.done() and not machine.faults
        manager.cancel()


def in_a_loop(test):
    def run():
        asyncio.run(test())

    return run


async def use(pool, model):
    with pool.lease(model) as lease:
        await lease


async def settle(pool):
    """Until the manager has done all that it can."""
    for _ in range(20):
        await pool._run(lambda: None)


@in_a_loop
async def test_models_that_fit_together_share_what_is_left_over():
    async with pooled(100, a=10, b=30) as (pool, machine, a, b):
        await use(pool, b)
        assert (machine.events, a.share, b.share) == (["+a", "+b"], 40, 60)


@in_a_loop
async def test_only_what_is_in_the_way_is_unloaded_and_the_least_recently_used_first():
    async with pooled(100, a=10, b=40, c=40, d=40) as (pool, machine, a, b, c, d):
        for model in b, c, b, d:
            await use(pool, model)
        assert machine.events == ["+a", "+b", "+c", "-c", "+d"] and a.llm


@in_a_loop
async def test_a_busy_model_finishes_its_requests_but_takes_no_more():
    async with pooled(100, a=60, b=60) as (pool, machine, a, b):
        with ExitStack() as first, ExitStack() as second, ExitStack() as third:
            await first.enter_context(pool.lease(a))
            for_b = second.enter_context(pool.lease(b))
            await settle(pool)
            for_a = third.enter_context(pool.lease(a))
            await settle(pool)
            assert (machine.events, for_a.done(), for_b.done()) == (["+a"], False, False)
            first.close()
            await for_b
            second.close()
            await for_a
        assert machine.events == ["+a", "-a", "+b", "-b", "+a"]


@in_a_loop
async def test_a_model_that_nobody_waits_for_any_more_disturbs_nobody():
    async with pooled(100, a=60, b=60) as (pool, machine, a, b):
        with pool.lease(a):
            with pool.lease(b):
                await settle(pool)
            await use(pool, a)
        await settle(pool)
        assert machine.events == ["+a"]


@in_a_loop
async def test_memory_that_another_program_took_is_made_up_for():
    async with pooled(100, a=30, b=30) as (pool, machine, _, b):
        machine.memory = 60
        await use(pool, b)
        assert machine.events == ["+a", "-a", "+b"]


@in_a_loop
async def test_a_failed_load_is_told_to_its_own_requests_and_is_tried_again():
    async with pooled(100, a=60, b=60) as (pool, machine, a, b):
        b.fails_at = "check"
        with pytest.raises(ApiError, match="b failed to load: its files are gone"):
            await use(pool, b)
        assert machine.events == ["+a"]
        b.fails_at = "load"
        with pytest.raises(ApiError, match="MemoryError"):
            await use(pool, b)
        b.fails_at = None
        await asyncio.gather(use(pool, a), use(pool, b))


@in_a_loop
async def test_a_model_is_idle_only_once_its_leases_and_their_threads_have_ended():
    async with pooled(100, idle_seconds=0, a=60) as (pool, _, a):
        thread = asyncio.Future()
        with pool.lease(a) as lease:
            await lease
            pool.keep_until(a, thread)
        await settle(pool)
        assert a.llm
        thread.set_result(None)
        await settle(pool)
        assert not a.llm


@pytest.mark.parametrize("seed", range(12))
def test_under_random_traffic_all_are_served_within_the_budget(seed):
    """Some clients never stop and overlap, which would starve the others if they could."""
    chance = random.Random(seed)

    async def hold(pool, model):
        with pool.lease(model) as lease:
            llm = await lease
            model.users += 1
            try:
                for _ in range(chance.randrange(9)):
                    await asyncio.sleep(0)
                    assert model.llm is llm
            finally:
                model.users -= 1

    async def hog(pool, model):
        while True:
            await hold(pool, model)
            await asyncio.sleep(0)

    async def visit(pool, models):
        for _ in range(6):
            task = asyncio.create_task(hold(pool, chance.choice(models)))
            if chance.random() < 0.3:
                await asyncio.sleep(0)
                task.cancel()
            else:
                await task

    async def run():
        wanted = {name: chance.randint(5, 100) for name in "abcde"}
        async with pooled(100, chance.choice([0, 1000]), **wanted) as (pool, _, *models):
            hogs = [asyncio.create_task(hog(pool, models[0])) for _ in range(4)]
            await asyncio.gather(*(visit(pool, models) for _ in range(4)))
            assert all(each.cancel() for each in hogs)

    asyncio.run(run())
