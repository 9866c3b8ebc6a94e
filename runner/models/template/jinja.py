"""What the sandbox's processes run: Jinja, as Hugging Face sets it up for chat templates."""

import io
import json
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from tutti_proto.ipc import JobError

LONGEST_REASON = 1000
DICT_ATTRIBUTES = frozenset(dir(dict))


class Generation(Extension):
    """`{% generation %}` marks what a model is trained on, which means nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class Environment(SandboxedEnvironment):
    """Unlike Hugging Face's, it lets a template change lists: they are its own copies."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Some templates read fields of every pair of messages, and the sandbox's checks are slow.
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, None)
            if type(value) in (bool, int, str):
                return value
        return super().getattr(obj, attribute)


def _add_breaks(tree: nodes.Template) -> nodes.Template:
    """End each loop that only idles once a flag is set.

    Templates written without `break` search all other messages for each one in this way, which
    takes quadratic time.
    """
    for loop in list(tree.find_all(nodes.For)):
        match loop:
            case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as only], else_=[]):
                idle, flag = only.body, only.test
                if isinstance(flag, nodes.Not) and not only.elif_:
                    idle, flag = only.else_, flag.node
                match flag:
                    case nodes.Getattr(node=nodes.Name(name=owner)) if owner not in (item, "loop"):
                        if not idle:
                            idle.append(nodes.Break(lineno=only.lineno))
    return tree


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@jinja2.pass_context
def _to_json(
    context: Context, value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any
) -> str:
    # Templates written for llama.cpp's Jinja pass it the generators that `map` gives.
    listed = list(value) if isinstance(value, Iterator) else value
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **layout)
    if indent is None:
        return encoder.encode(listed)
    return _join(encoder.iterencode(listed), context["_max_length"])  # depth multiplies its length


def _join(chunks: Iterator[str], max_length: int) -> str:
    text = io.StringIO(newline="")
    for chunk in chunks:
        if text.tell() + len(chunk) > max_length:
            raise ValueError(f"it wrote too much text, over {max_length} characters")
        text.write(chunk)
    return text.getvalue()


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    extensions = [Generation, loopcontrols]
    environment = Environment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(_add_breaks(environment.parse(source)))


def render(source: str, variables: dict[str, Any], now: float, max_length: int) -> bytes:
    variables |= {"strftime_now": datetime.fromtimestamp(now).strftime, "_max_length": max_length}
    try:
        text = _join(_compile(source).generate(variables), max_length)
    except Exception as error:  # a template is a program, and can fail in any way
        raise JobError(str(error)[:LONGEST_REASON] or type(error).__name__) from None
    return text.encode(errors="surrogatepass")
