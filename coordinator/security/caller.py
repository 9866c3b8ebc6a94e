"""Who sent a request."""

from dataclasses import dataclass

from starlette.types import Scope


@dataclass(frozen=True, slots=True)
class Caller:
    id: str  # scopes stored responses, reasoning and affinity; reveals nothing of the key
    admin: bool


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
