"""Tasks that last as long as a block."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def running(*awaitables: Awaitable[Any]) -> Iterator[list[asyncio.Future[Any]]]:
    """Unlike a TaskGroup, it cancels what is left, and raises only what the block awaits."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(each) for each in awaitables]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()  # which also keeps asyncio from logging the failure of one that is done
