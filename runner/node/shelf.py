"""The models that a node has on disk, or could pull. Commands can name nothing else."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from runner.errors import RunnerError
from runner.models.describe import describe
from runner.models.files import ModelFiles, fetch, local_files
from runner.models.fit import known_need, memory_need
from runner.models.resolve import resolve_profile
from runner.models.spec import ModelSpec
from runner.node.tasks import in_background
from tutti_proto.cluster_pb2 import ModelInfo

log = logging.getLogger(__name__)

_RESCAN_SECONDS = 15.0


@dataclass
class Item:
    spec: ModelSpec
    info: ModelInfo
    need: int = 0
    named: bool = False  # by the operator, who has answered for its fit
    files: ModelFiles | None = None
    error: str = ""
    pulling: asyncio.Task[None] | None = None
    progress: tuple[int, int] = (0, 0)

    def stock(self, files: ModelFiles) -> None:
        """Reads the model's metadata, so it belongs off the event loop."""
        self.info = describe(files, resolve_profile(files))
        self.need, self.files, self.error = memory_need(self.spec), files, ""


class Shelf:
    def __init__(self, catalog: Iterable[ModelSpec]) -> None:
        self.items = {
            spec.name: Item(spec, ModelInfo(name=spec.name), known_need(spec) or 0)
            for spec in catalog
        }

    async def add(self, spec: ModelSpec) -> None:
        """Fetch a model that the operator named. It replaces the catalog's of that name."""
        item = Item(spec, ModelInfo(name=spec.name), named=True)
        await in_background(lambda: item.stock(fetch(spec, None)))
        self.items[spec.name] = item

    def item(self, name: str) -> Item:
        if name not in self.items:
            raise RunnerError(f"this node has no model {name!r}; it has {', '.join(self.items)}")
        return self.items[name]

    def pull(self, item: Item, changed: Callable[[], None]) -> None:
        if not item.files and not item.pulling:
            item.error, item.pulling = "", asyncio.create_task(self._pull(item, changed))
            changed()

    async def watch(self, changed: Callable[[], None]) -> None:
        """Notice what is on disk, also after a `runner pull` in another terminal."""
        while True:
            for item in [item for item in self.items.values() if not (item.files or item.pulling)]:
                if await in_background(partial(self._find, item)):
                    changed()
            await asyncio.sleep(_RESCAN_SECONDS)

    @staticmethod
    def _find(item: Item) -> bool:
        try:
            if files := local_files(item.spec):
                item.stock(files)
        except (RunnerError, OSError) as error:
            item.error = str(error)
        return item.files is not None

    @staticmethod
    async def _pull(item: Item, changed: Callable[[], None]) -> None:
        def note(done: int, total: int) -> None:
            item.progress = (done, total)

        try:
            await in_background(lambda: item.stock(fetch(item.spec, note)))
        except (RunnerError, OSError) as error:
            item.error = str(error)
            log.error("cannot pull %s: %s", item.spec.name, error)
        finally:
            item.pulling, item.progress = None, (0, 0)
            changed()
