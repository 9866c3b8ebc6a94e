"""Who sent a request."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from starlette.types import Scope

from coordinator.errors import ApiError


def matches(model: str, patterns: Sequence[str]) -> bool:
    """In any letter case. With no patterns, every model does."""
    name, lowered = model.lower(), map(str.lower, patterns)
    return not patterns or any(name == each or fnmatchcase(name, each) for each in lowered)


@dataclass(frozen=True, slots=True)
class Caller:
    id: str  # scopes stored responses, reasoning and affinity; reveals nothing of the key
    admin: bool
    name: str = ""  # the key's, as `runner usage` shows it
    models: tuple[str, ...] = ()  # patterns of the models that it may use; none allows all
    reasoning_field: str | None = None  # in place of the coordinator's

    def may_use(self, model: str) -> bool:
        """`model` is a served name, so that an alias opens nothing."""
        return matches(model, self.models)

    def check_model(self, model: str) -> None:
        if not self.may_use(model):
            message = f"This key may not use {model!r:.260}. It may use: {', '.join(self.models)}."
            raise ApiError(403, message, field="model", code="model_not_allowed")

    def check_admin(self, action: str) -> None:
        if not self.admin:
            raise ApiError(403, f"{action} needs the admin key.", code="admin_key_required")


LOCAL = Caller(id="local", admin=True, name="(local)")
_SCOPE_KEY = "tutti.caller"
_TRACE_KEY = "tutti.trace"


def set_caller(scope: Scope, caller: Caller, trace_id: str) -> None:
    scope[_SCOPE_KEY] = caller
    scope[_TRACE_KEY] = trace_id


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope[_SCOPE_KEY]
    return caller


def trace_id_of(scope: Scope) -> str:
    """The request's id, as sent in `X-Request-Id` and written to the logs."""
    trace_id: str = scope[_TRACE_KEY]
    return trace_id
