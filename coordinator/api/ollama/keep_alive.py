"""How long a request asks for its model to stay loaded. That is for admins to say."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from coordinator.api.context import RequestContext
from coordinator.api.errors import invalid
from coordinator.cluster.commands import load_model, unload_model
from tutti_proto.cluster_pb2 import ModelInfo

KeepAlive = float | Annotated[str, Meta(max_length=100)]

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]++\.?+[0-9]*+|\.[0-9]++"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_UNITS)})")
_DURATION = re.compile(rf"[+-]?(?:{_TERM.pattern})+")
_NEVER = -1.0
_LONGEST = 100 * 365 * 86400


def seconds(keep_alive: float | str | None) -> float | None:
    """From a number, or a duration as Go writes it. Negative is for ever."""
    if isinstance(keep_alive, str):
        text = keep_alive.strip().lower()
        if not text:
            return None
        if re.fullmatch(rf"[+-]?(?:{_NUMBER})", text):
            text += "s"
        if not _DURATION.fullmatch(text):
            cure = "Write seconds, or a time such as '10m' or '1h30m'; -1 is for ever."
            raise invalid("keep_alive", f"{keep_alive!r} is not a duration. {cure}")
        keep_alive = sum(float(number) * _UNITS[unit] for number, unit in _TERM.findall(text))
        keep_alive *= -1 if text[0] == "-" else 1
    return keep_alive if keep_alive is None or 0 <= keep_alive <= _LONGEST else _NEVER


def granted(ctx: RequestContext, keep_alive: float | str | None) -> float | None:
    """Many clients send it unasked, so from other callers it is ignored and not refused."""
    wanted = seconds(keep_alive)
    if wanted is None or ctx.caller.admin:
        return wanted
    ctx.warnings.append("keep_alive was ignored: this caller may not manage models.")
    return None


async def load_or_unload(
    ctx: RequestContext, model: ModelInfo, keep_alive: float | str | None
) -> Literal["load", "unload"]:
    """What a request without input means."""
    registry = ctx.services.cluster.registry
    if seconds(keep_alive) == 0:
        ctx.caller.check_admin("Unloading a model")
        await unload_model(registry, model.name)
        return "unload"
    timeout = ctx.services.settings.queue_timeout
    await load_model(registry, model.name, granted(ctx, keep_alive), ctx.caller, timeout)
    return "load"
