"""Routes that manage named keys, and report what each key has used."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, TypeVar

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.api.body import read_json
from coordinator.api.errors import invalid
from coordinator.api.limits import MAX_MODEL_NAME
from coordinator.api.wire import json_response, timestamp
from coordinator.errors import ApiError
from coordinator.security.caller import caller_of, matches
from coordinator.security.named_keys import NamedKey, PerMinute, ReasoningField, same_name
from coordinator.services import Services
from coordinator.usage import UsageRow

log = logging.getLogger(__name__)

_GROUPS = ("day", "key", "model")
_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
_Pattern = Annotated[str, Meta(max_length=MAX_MODEL_NAME)]


# A mistyped limit must not give a key with none.
class _NameBody(Struct, forbid_unknown_fields=True):
    name: str


class _KeyBody(_NameBody):
    per_minute: PerMinute | UnsetType | None = UNSET
    models: Annotated[list[_Pattern], Meta(max_length=100)] | UnsetType | None = UNSET
    reasoning_field: ReasoningField | UnsetType | None = UNSET


Body = TypeVar("Body", bound=_NameBody)


def routes(services: Services) -> list[Route]:
    keys, usage = _Keys(services), _Usage(services)
    return [
        Route("/api/keys", keys.listing),
        Route("/api/keys", keys.add, methods=["POST"]),
        Route("/api/keys/edit", keys.edit, methods=["POST"]),
        Route("/api/keys/replace", keys.replace, methods=["POST"]),
        Route("/api/keys/revoke", keys.revoke, methods=["POST"]),
        Route("/api/usage", usage.report),
    ]


@dataclass(frozen=True)
class _Keys:
    services: Services

    async def listing(self, request: Request) -> Response:
        await self._begin(request)
        ring = self.services.keys
        configured = [
            {"id": key.caller.id, "name": key.caller.name, "per_minute": key.per_minute}
            for key in ring.configured.values()
        ]
        named = [_describe(key) for key in ring.named.active]
        return _uncached({"keys": named, "configured": configured, "required": ring.required})

    async def add(self, request: Request) -> Response:
        body, ring = await self._read(request, _KeyBody), self.services.keys
        was_keyless, (limits, warnings) = not ring.required, self._limits(body)
        if was_keyless:
            await ring.prepare_admin_key()
        key, secret = await ring.named.add(body.name, **limits)
        reply = await self._changed("added", key, warnings)
        reply["key"] = secret
        if was_keyless:
            reply["admin_key"] = ring.access.admin_key
            reply["warnings"].append(
                "This server asked for no key until now. From now on every client needs one, and "
                "managing needs the admin key."
            )
        return _uncached(reply)

    async def edit(self, request: Request) -> Response:
        body = await self._read(request, _KeyBody)
        limits, warnings = self._limits(body)
        key = await self.services.keys.named.edit(body.name, **limits)
        return _uncached(await self._changed("edited", key, warnings))

    async def replace(self, request: Request) -> Response:
        body = await self._read(request, _NameBody)
        key, secret = await self.services.keys.named.replace(body.name)
        return _uncached(await self._changed("replaced", key) | {"key": secret})

    async def revoke(self, request: Request) -> Response:
        body, ring = await self._read(request, _NameBody), self.services.keys
        if any(same_name(key.caller.name, body.name) for key in ring.configured.values()):
            raise invalid(
                "name",
                "only a named key can be revoked. This one is set by --api-key or --admin-key, "
                "or generated in their absence: change those settings.",
            )
        return _uncached(await self._changed("revoked", await ring.named.revoke(body.name)))

    async def _begin(self, request: Request) -> None:
        caller_of(request.scope).check_admin("Managing keys")
        await self.services.keys.sync()

    async def _read(self, request: Request, kind: type[Body]) -> Body:
        await self._begin(request)
        return await read_json(request, kind)

    async def _changed(
        self, verb: str, key: NamedKey, warnings: Iterable[str] = ()
    ) -> dict[str, Any]:
        log.info("key %s", verb, extra={"fields": {"key": key.name}})
        warnings = list(warnings)
        if not await self.services.keys.sync():
            warnings.append(
                "Redis is down, so only this coordinator has the change until Redis is back. "
                "If that is too late, repeat it on the others."
            )
        return _describe(key) | {"warnings": warnings}

    def _limits(self, body: _KeyBody) -> tuple[dict[str, Any], list[str]]:
        limits = {name: value for name, value in asdict(body).items() if value is not UNSET}
        del limits["name"]
        warnings: list[str] = []
        if "models" in limits:
            served = (self._served(name.strip(), warnings) for name in limits["models"] or ())
            limits["models"] = tuple(dict.fromkeys(served))
        return limits, warnings

    def _served(self, pattern: str, warnings: list[str]) -> str:
        """Requests are checked after aliases, so a list that held an alias would allow nothing."""
        if not (pattern and pattern.isprintable()):
            raise invalid("models", "expected a model's name, or a pattern such as `qwen*`.")
        cluster = self.services.cluster
        if any(matches(model.name, [pattern]) for model in cluster.models()):
            return pattern
        try:
            target = pattern if set(pattern) & set("*?[") else cluster.resolve(pattern).name
        except ApiError:
            target = pattern
        if target == pattern:
            warnings.append(f"No model matches {pattern!r} at present.")
        else:
            warnings.append(f"{pattern!r} stands for {target!r}, so the key may use that.")
        return target


def _describe(key: NamedKey) -> dict[str, Any]:
    return {
        "id": key.id,
        "name": key.name,
        "per_minute": key.per_minute,
        "models": key.models,
        "reasoning_field": key.reasoning_field,
        "created": timestamp(int(key.created)),
    }


@dataclass(frozen=True)
class _Usage:
    services: Services

    async def report(self, request: Request) -> Response:
        query, caller = request.query_params, caller_of(request.scope)
        since, until = _day(request, "since", date.min), _day(request, "until", date.max)
        if since > until:
            raise invalid("since", f"{since} is after `until`, {until}.")
        groups = [each.strip().lower() for each in query.get("by", ",".join(_GROUPS)).split(",")]
        if not set(groups) <= set(_GROUPS):
            raise invalid("by", "expected some of day, key and model, separated by commas.")
        names, models = query.getlist("key"), query.getlist("model")
        if len(names) + len(models) > 100:
            raise invalid("key", "expected at most 100 keys and models.")
        rows, warnings = await self.services.cluster.usage.read(since, until)

        def summarize() -> Response:
            chosen = (
                row
                for row in rows
                if (caller.admin or row.key_id == caller.id)
                and (not names or any(same_name(row.key, name) for name in names))
                and matches(row.model, models)
            )
            return _uncached({"usage": self._sums(chosen, groups), "warnings": warnings})

        return await asyncio.to_thread(summarize)

    def _sums(self, rows: Iterable[UsageRow], groups: Sequence[str]) -> list[dict[str, Any]]:
        sums: dict[tuple[str, ...], dict[str, Any]] = {}
        for row in rows:
            fields = asdict(row) | {"key": self.services.keys.named.label(row.key_id, row.key)}
            group = {name: fields[name] for name in groups}
            total = sums.setdefault(tuple(group.values()), group | dict.fromkeys(_COUNTS, 0))
            for name in _COUNTS:
                total[name] += fields[name]
            total["total_tokens"] = total["prompt_tokens"] + total["completion_tokens"]
        return [sums[group] for group in sorted(sums)]


def _day(request: Request, name: str, default: date) -> str:
    try:
        return str(date.fromisoformat(request.query_params.get(name, "").strip() or str(default)))
    except ValueError:
        raise invalid(name, "expected a day, written as YYYY-MM-DD.") from None


def _uncached(value: object) -> Response:
    return json_response(value, headers={"Cache-Control": "no-store"})
