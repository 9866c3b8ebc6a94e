"""Compiles a client's schemas in a child process first, under a limit on time and memory.

llguidance cannot be interrupted, and its panics quote the schema on stderr. What compiled within
the limits is then safe to compile in the worker, where its matcher is needed.
"""

import hashlib
import pickle
import threading

from cachetools import LRUCache, cached

from runner.generation.grammar.matcher import GrammarError
from tutti_proto.ipc import JobError, LimitExceeded
from tutti_proto.ipc.pool import Pool

CPU_SECONDS = 2
MEMORY = 512 * 2**20

_POOL = Pool(
    "runner.generation.grammar.schemas",
    size=2,
    idle_seconds=600,
    cpu_seconds=CPU_SECONDS,
    memory=MEMORY,
    quiet=True,
)


def call(function: str, *arguments: object) -> str:
    """Call a function of `schemas` in the child. Raises GrammarError."""
    try:
        result, overrun = _cached_call(function, *arguments)
    except JobError:
        raise GrammarError("compiling it crashed") from None
    if overrun:
        raise GrammarError(f"to compile, {overrun}")
    return result


def _digest(*arguments: object) -> bytes:
    return hashlib.sha256(pickle.dumps(arguments)).digest()


# Overruns are cached too, and equal calls wait for the first: `n` choices must not cost n limits.
@cached(LRUCache(64), key=_digest, condition=threading.Condition())
def _cached_call(function: str, *arguments: object) -> tuple[str, str]:
    try:
        return _POOL.call(function, *arguments, gives=str), ""
    except LimitExceeded as error:
        return "", str(error)
