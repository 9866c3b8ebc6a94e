"""The sandbox's process: Jinja, as Hugging Face sets it up for chat templates.

It is run by its path and imports nothing of ours, so that it starts quickly and stays small.
"""

import json
import signal
import sys
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

LONGEST_REASON = 1000


class Generation(Extension):
    """`{% generation %}` marks what a model is trained on, which means nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class Environment(SandboxedEnvironment):
    """Unlike Hugging Face's, it lets a template change lists: they are its own copies."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Templates without `break` read a flag for every pair of messages, and the checks are slow.
        if type(obj) is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, None)
            if type(value) in (bool, int, str):
                return value
        return super().getattr(obj, attribute)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    # Templates written for llama.cpp's Jinja pass it the generators that `map` gives.
    listed = list(value) if isinstance(value, Iterator) else value
    return json.dumps(listed, ensure_ascii=ensure_ascii, indent=indent, **layout)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    extensions = [Generation, loopcontrols]
    environment = Environment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(source)


def _answer(order: dict[str, Any], longest: int) -> dict[str, str]:
    # The timer counts processor time, so a busy machine does not trip it. It ends the process.
    signal.setitimer(signal.ITIMER_PROF, order["seconds"])
    try:
        clock = {"strftime_now": datetime.fromtimestamp(order["now"]).strftime}
        text = _compile(order["source"]).render(order["variables"] | clock)
    except Exception as error:  # a template is a program, and can fail in any way
        return {"error": str(error)[:LONGEST_REASON] or type(error).__name__}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return {"text": text} if len(text) <= longest else {"error": "it wrote far too much text"}


def serve(connection: Connection) -> None:
    try:
        while True:
            order = connection.recv_bytes()
            answer = _answer(json.loads(order), longest=2**20 + 32 * len(order))
            connection.send_bytes(json.dumps(answer).encode())
    except (EOFError, OSError):
        return  # the worker has gone


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
