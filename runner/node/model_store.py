"""The models that a node has on disk, or could pull. Commands can name nothing else."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from runner.errors import RunnerError
from runner.models.files import ModelFiles, fetch, local_files
from runner.models.fit import known_need, memory_need
from runner.models.progress import show_progress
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
    progress: tuple[int, int, str] = (0, 0, "")  # while pulling: bytes done, in all, and the stage

    def fetch(self) -> None:
        """Download and convert whatever is missing. Blocks."""
        with show_progress(self.spec.name) as show:

            def report(done: int, total: int, stage: str) -> None:
                self.progress = (done, total, stage)
                show(done, total, stage)

            self.set_files(fetch(self.spec, report))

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

    def add(self, spec: ModelSpec) -> None:
        """Add a model that the operator named, in place of the catalog's of that name. Blocks.

        One that must be pulled first is left for later, when the cluster can see its progress.
        """
        model = StoredModel(spec, ModelInfo(name=spec.name), memory_need(spec), named=True)
        if local_files(spec):
            model.fetch()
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
            for model in [m for m in self.models.values() if not (m.files or m.named)]:
                if not model.pulling and await in_background(self._find, model):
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
        try:
            await in_background(model.fetch)
        except (RunnerError, OSError) as error:
            model.error = str(error)
            if not model.named:  # that ends the node, with the same words
                log.error("cannot pull %s: %s", model.spec.name, error)
        finally:
            model.pulling, model.progress = None, (0, 0, "")
            changed()
