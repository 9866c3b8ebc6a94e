"""What the sandbox's processes run: Jinja, as Hugging Face sets it up for chat templates."""

import json
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from tutti_proto.ipc import JobError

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


def render(source: str, variables: dict[str, Any], now: float, max_length: int) -> bytes:
    try:
        text = _compile(source).render(variables, strftime_now=datetime.fromtimestamp(now).strftime)
    except Exception as error:  # a template is a program, and can fail in any way
        raise JobError(str(error)[:LONGEST_REASON] or type(error).__name__) from None
    if len(text) > max_length:
        raise JobError("it wrote far too much text")
    return text.encode(errors="surrogatepass")
