"""The models that a node's flags name, at its start and on each reload."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from coordinator.errors import StartupError
from coordinator.settings_file import NODE_LIVE, Flags, RunningSettings
from runner.cli.catalog import load_catalog
from runner.cli.options import cache_settings_from, engines_from
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.fit import check_fit, default_spec
from runner.models.spec import ModelSpec, catalog_specs, parse_spec, with_drafts
from runner.node.launcher import WorkerLauncher
from runner.node.model_store import ModelStore
from runner.node.node import Node
from runner.node.tasks import in_background
from tutti_proto.cluster_pb2 import CommandResult

log = logging.getLogger(__name__)


class NodeModels:
    def __init__(
        self, settings: RunningSettings, engines: Sequence[str], launcher: WorkerLauncher
    ) -> None:
        self.node: Node | None = None  # once it has loaded its first models
        self._settings = settings
        self._engines = engines
        self._launcher = launcher
        self._default = ""  # the card that it chose for lack of --model
        self._reloading = asyncio.Lock()
        self._parsed: dict[str, ModelSpec] = {}  # by the text that named it
        self._fitting: list[ModelSpec] = []

    def prepare(self) -> tuple[ModelStore, list[ModelSpec], str]:
        """The node's models, those to load now, and a hint of a better one. Blocks."""
        flags, engine = self._settings.flags, self._engines[0]
        catalog, device = load_catalog(flags["cards"]), self._launcher.device(engine)
        hint = ""
        if not flags["models"]:
            spec, hint = default_spec(catalog, engine, device)
            self._default = spec.name
        specs, others = self._specs(flags, catalog)
        for engine in {spec.engine for spec in specs}:
            if warning := self._launcher.device(engine).warning:
                log.warning("%s", warning)
        store = ModelStore(others)
        for spec in specs:
            store.add(spec)
        return store, specs, hint

    async def check(self, flags: Flags) -> None:
        """Raises StartupError if a reload with these flags would be refused."""
        try:
            if self.node:
                await in_background(self._reread, flags)
        except RunnerError as error:
            raise StartupError(str(error)) from None

    async def reload(self) -> CommandResult:
        try:
            async with self._reloading:
                result = await self._reload()
        except (RunnerError, StartupError) as error:
            log.error("the node could not reload: %s", error)
            return CommandResult(error=str(error))
        fields = {"applied": list(result.applied), "needs_restart": list(result.needs_restart)}
        log.info("reloaded the node", extra={"fields": fields})
        return result

    async def _reload(self) -> CommandResult:
        if not self.node:
            raise RunnerError("this node is still starting: reload once it serves")
        flags, _ = await in_background(self._settings.read)
        applied = await self.node.reload(*await in_background(self._reread, flags))
        joined = self._settings.flags["join"]  # or the coordinator here has said it already
        return CommandResult(
            applied=applied, needs_restart=self._settings.needs_restart(flags) if joined else ()
        )

    def _reread(self, flags: Flags) -> tuple[list[ModelSpec], list[ModelSpec]]:
        try:  # the next start must work too
            engines_from(flags)
            cache_settings_from(flags)
        except click.UsageError as error:
            raise RunnerError(f"{self._settings.file.path}: {error.message}") from None
        catalog = Catalog.load(flags["cards"])
        if catalog.problems:  # to skip the card, as a start does, would remove its model
            raise RunnerError("; ".join(catalog.problems))
        return self._specs(self._settings.flags | {n: flags[n] for n in NODE_LIVE}, catalog)

    def _parse(self, text: str, catalog: Catalog) -> ModelSpec:
        """A model whose files have gone since the start must not hold up a change of keys."""
        known = self._parsed.get(text)
        place = known.source.location if known else None
        if not known or not isinstance(place, Path) or place.exists() or catalog.named(text):
            known = self._parsed[text] = parse_spec(text, catalog, *self._engines)
        else:
            cure = "put it back and reload to apply its card"
            log.warning("%s is gone, so %s keeps its old settings: %s", place, known.name, cure)
        return known

    def _specs(self, flags: Flags, catalog: Catalog) -> tuple[list[ModelSpec], list[ModelSpec]]:
        """Those that the flags name, and those that the node only offers."""
        engines = self._engines
        specs = [self._parse(text, catalog) for text in flags["models"]]
        if not specs and catalog.named(self._default):
            specs = [parse_spec(self._default, catalog, engines[0])]
        for name, count in Counter(spec.name for spec in specs).items():
            if count > 1:
                cure = "write --model NAME=SOURCE for each"
                raise RunnerError(f"{count} models are named {name}: {cure}")
        specs = with_drafts(specs, flags["drafts"], catalog)
        if flags["shards"] and engines[0] == "mlx":
            specs = [replace(spec, ranks=len(flags["shards"]) + 1) for spec in specs]
        # llama.cpp deals a split model's layers by the memory that it finds at load.
        measured_later = flags["shards"] and engines[0] == "llamacpp"
        if flags["models"] and not flags["ignore_fit"] and not measured_later:
            for spec in specs:
                if spec not in self._fitting:
                    check_fit(spec, self._launcher.device(spec.engine))
            self._fitting = specs
        # A split model has its shards to itself.
        return specs, [] if flags["shards"] else catalog_specs(catalog, *engines)
