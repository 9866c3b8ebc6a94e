"""The models that a node has on disk, or could pull. Commands can name nothing else."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from runner.errors import RunnerError
from runner.models.files import ModelFiles, fetch, local_files
from runner.models.fit import known_need, memory_need
from runner.models.resolve import resolve_profile
from runner.models.spec import ModelSpec
from runner.node.tasks import in_background
from tutti_proto.cluster_pb2 import ModelInfo

log = logging.getLogger(__name__)

_RESCAN_SECONDS = 15.0


@dataclass
class StoredModel:
    spec: ModelSpec
    info: ModelInfo
    need: int = 0
    named: bool = False  # by the operator, so it counts as fitting
    files: ModelFiles | None = None
    error: str = ""
    pulling: asyncio.Task[None] | None = None
    progress: tuple[int, int] = (0, 0)

    def set_files(self, files: ModelFiles) -> None:
        """Reads the model's metadata, so it belongs off the event loop."""
        self.info = files.describe(resolve_profile(files))
        self.need, self.files, self.error = memory_need(self.spec), files, ""


class ModelStore:
    def __init__(self, catalog: Iterable[ModelSpec]) -> None:
        self.models = {
            spec.name: StoredModel(spec, ModelInfo(name=spec.name), known_need(spec) or 0)
            for spec in catalog
        }

    async def add(self, spec: ModelSpec) -> None:
        """Fetch a model that the operator named. It replaces the catalog's of that name."""
        model = StoredModel(spec, ModelInfo(name=spec.name), named=True)
        await in_background(lambda: model.set_files(fetch(spec, None)))
        self.models[spec.name] = model

    def get(self, name: str) -> StoredModel:
        if name not in self.models:
            raise RunnerError(f"this node has no model {name!r}; it has {', '.join(self.models)}")
        return self.models[name]

    def pull(self, model: StoredModel, changed: Callable[[], None]) -> None:
        if not model.files and not model.pulling:
            model.error, model.pulling = "", asyncio.create_task(self._pull(model, changed))
            changed()

    async def watch(self, changed: Callable[[], None]) -> None:
        """Notice what is on disk, also after a `runner pull` in another terminal."""
        while True:
            for model in [m for m in self.models.values() if not (m.files or m.pulling)]:
                if await in_background(self._find, model):
                    changed()
            await asyncio.sleep(_RESCAN_SECONDS)

    @staticmethod
    def _find(model: StoredModel) -> bool:
        try:
            if files := local_files(model.spec):
                model.set_files(files)
        except (RunnerError, OSError) as error:
            model.error = str(error)
        return model.files is not None

    @staticmethod
    async def _pull(model: StoredModel, changed: Callable[[], None]) -> None:
        def report(done: int, total: int, stage: str = "downloading") -> None:
            model.progress = (done, total)

        try:
            await in_background(lambda: model.set_files(fetch(model.spec, report)))
        except (RunnerError, OSError) as error:
            model.error = str(error)
            log.error("cannot pull %s: %s", model.spec.name, error)
        finally:
            model.pulling, model.progress = None, (0, 0)
            changed()
