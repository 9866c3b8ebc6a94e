"""Markdown as a tree of elements, in the shape that the page's `lib/dom.js` takes."""

from msgspec import Struct


class Element(Struct):
    tag: str
    attrs: dict[str, str] = {}
    children: "list[Element | str]" = []


Child = Element | str
