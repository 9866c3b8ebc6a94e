"""Turns an exception into the failure of one request."""

import logging

from runner.errors import InvalidRequest, PromptTooLong
from tutti_proto import generation_pb2 as pb

log = logging.getLogger(__name__)


class UnreadableCall(Exception):
    """The client has pieces of a call that turned out not to be one."""


def failure_of(error: BaseException) -> pb.Failure:
    if isinstance(error, UnreadableCall):
        return pb.Failure(kind=pb.FAILURE_KIND_UNREADABLE_CALL, message=str(error))
    if isinstance(error, InvalidRequest):
        too_long = isinstance(error, PromptTooLong)
        kind = pb.FAILURE_KIND_TOO_LONG if too_long else pb.FAILURE_KIND_INVALID
        message = str(error).encode(errors="replace")  # it may quote half a surrogate pair
        return pb.Failure(kind=kind, message=message.decode(), field=error.field)
    log.error("a request failed", exc_info=error)
    cause = str(error) or type(error).__name__
    return pb.Failure(kind=pb.FAILURE_KIND_INTERNAL, message=f"the worker failed: {cause}")
