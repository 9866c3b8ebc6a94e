"""The shape in which the page's `lib/dom.js` takes an element."""

from msgspec import Struct


class Element(Struct):
    tag: str
    attrs: dict[str, str] = {}
    children: "list[Element | str]" = []


Child = Element | str
