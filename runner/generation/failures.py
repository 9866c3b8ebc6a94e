"""Turns an exception into the failure of one request."""

import logging

from runner.errors import InvalidRequest, PromptTooLong
from tutti_proto import generation_pb2 as pb

log = logging.getLogger(__name__)


def failure_of(error: BaseException) -> pb.Failure:
    if isinstance(error, InvalidRequest):
        too_long = isinstance(error, PromptTooLong)
        kind = pb.FAILURE_KIND_TOO_LONG if too_long else pb.FAILURE_KIND_INVALID
        return pb.Failure(kind=kind, message=str(error), field=error.field)
    log.error("a request failed", exc_info=error)
    cause = str(error) or type(error).__name__
    return pb.Failure(kind=pb.FAILURE_KIND_INTERNAL, message=f"the worker failed: {cause}")
