"""The threads that work for the event loop. See Note [The pipeline comes first]."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar, TypeVarTuple

from ..util.threads import executor

Outcome = TypeVar("Outcome")
Arguments = TypeVarTuple("Arguments")


class Pools:
    """One for each kind of work, so that a flood of one kind holds up no other."""

    def __init__(self) -> None:
        self.reports = executor("reports", 2)
        self.removals = executor("removals", 1)
        self.encoder = executor("encoder", 1)
        self.images = executor("images", 2)

    def close(self) -> None:
        for pool in (self.reports, self.removals, self.encoder, self.images):
            pool.shutdown(cancel_futures=True)


async def on(
    pool: Executor, function: Callable[[*Arguments], Outcome], *arguments: *Arguments
) -> Outcome:
    return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)
