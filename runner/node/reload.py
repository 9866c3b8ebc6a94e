"""Gives a running node new specs, and restarts only the workers whose spec has changed."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from runner.errors import RunnerError
from runner.models.spec import ModelSpec
from runner.node.loader import Loader
from runner.node.model_store import StoredModel, rescan
from runner.node.tasks import in_background


async def reload_models(
    loader: Loader, named: Sequence[ModelSpec], catalog: Sequence[ModelSpec]
) -> list[str]:
    """Returns what has changed, each in a few words.

    Raises RunnerError, with nothing changed, if a model's files cannot be had. One whose worker
    then fails stays as it was, any that made way for it comes back, and the error comes last.
    """
    models = loader.store.models
    wanted = {s.name: (s, False) for s in catalog} | {s.name: (s, True) for s in named}
    changed = [
        await _prepare(loader, spec, is_named)
        for name, (spec, is_named) in wanted.items()
        if name not in models or (models[name].spec, models[name].named) != (spec, is_named)
    ]
    running = {name: models[name] for name in loader.workers}
    added = [model for model in changed if model.named and model.spec.name not in running]
    steps = [_remove(loader, name) for name in models if name not in wanted]
    steps += [_replace(loader, model) for model in changed if model not in added]
    outcomes = await asyncio.gather(*steps, return_exceptions=True)
    # Only now, since they may need the memory of those that have gone.
    loads = await asyncio.gather(*(_replace(loader, m) for m in added), return_exceptions=True)
    if any(isinstance(outcome, RunnerError) for outcome in loads):
        for name in running.keys() - loader.workers.keys():
            models[name] = running[name]
            with suppress(RunnerError):  # its offer then says why
                await loader.load(name, preempt=False)
    outcomes += loads
    loader.changed()
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return [str(outcome) for outcome in outcomes]


async def _prepare(loader: Loader, spec: ModelSpec, named: bool) -> StoredModel:
    old = loader.store.models.get(spec.name)
    dropped = old and old.named and not named
    model = await in_background(StoredModel.of, spec, named)
    if not named and (dropped or spec.name not in loader.workers):
        await in_background(rescan, model)
        return model
    loader.memory.check_fit(model)
    try:
        await in_background(model.fetch)
    except OSError as error:
        raise RunnerError(f"cannot read the files of {spec.name}: {error}") from error
    loader.memory.check_fit(model)
    return model


async def _remove(loader: Loader, name: str) -> str:
    await loader.store.stop_pull(loader.store.get(name))
    while name in loader.workers:  # a request may load it again meanwhile
        await loader.unload(name, finish_replies=True)
    del loader.store.models[name]
    return f"removed {name}"


async def _replace(loader: Loader, model: StoredModel) -> str:
    name, models = model.spec.name, loader.store.models
    if old := models.get(name):
        await loader.store.stop_pull(old)
    models[name], worker = model, loader.workers.get(name)
    was_named = old is not None and old.named
    if not old or not worker or worker.is_stopping:
        if model.named and not was_named:
            return await _add(loader, name, old)
        return f"{'changed' if old else 'added'} {name}"
    if was_named and not model.named:
        await loader.unload(name, finish_replies=True)
        return f"unloaded {name}"
    if old.spec == model.spec:
        model.info = old.info
        return f"added {name}"
    with loader.queued(name):
        await loader.unload(name, finish_replies=True)
        try:
            await loader.restart(name, worker, old.need)
        except RunnerError as error:
            models[name] = old
            with suppress(RunnerError):  # its offer then says why
                await loader.restart(name, worker, old.need)
            raise RunnerError(f"{error}; it keeps its earlier settings") from error
    return f"restarted {name}"


async def _add(loader: Loader, name: str, old: StoredModel | None) -> str:
    try:
        await loader.start(name)
    except RunnerError:
        # So that the next reload tries again.
        if old:
            loader.store.models[name] = old
        else:
            del loader.store.models[name]
        raise
    return f"loaded {name}"
