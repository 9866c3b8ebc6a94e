"""Who sent a request."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from starlette.types import Scope


@dataclass(frozen=True, slots=True)
class Caller:
    id: str  # scopes stored responses, reasoning and affinity; reveals nothing of the key
    admin: bool
    name: str = ""  # the key's, as `runner usage` shows it
    models: tuple[str, ...] = ()  # patterns of the models that it may use; none allows all
    reasoning_field: str | None = None  # in place of the coordinator's

    def may_use(self, model: str) -> bool:
        return not self.models or any(fnmatchcase(model, pattern) for pattern in self.models)


LOCAL = Caller(id="local", admin=True)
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
