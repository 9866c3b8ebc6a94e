"""Work that runs beside the event loop, and must not hold up the exit."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


async def in_background(work: Callable[..., Result], *arguments: Any) -> Result:
    """Like `asyncio.to_thread`, but Ctrl-C does not wait for a download to finish."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work(*arguments))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


@asynccontextmanager
async def running(work: Coroutine[Any, Any, Any]) -> AsyncIterator[asyncio.Task[Any]]:
    """A task that has ended, its clean-up too, by the time that the block has."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def finish_unless(stopping: asyncio.Event, *tasks: asyncio.Task[None]) -> bool:
    """Wait for one of the tasks, raising its error. Return False if told to stop first."""
    async with running(stopping.wait()) as stopped:
        done, _ = await asyncio.wait([stopped, *tasks], return_when=asyncio.FIRST_COMPLETED)
    for task in done:
        task.result()
    return stopped not in done
