"""Images pass through a template as placeholders in the text, which tokens then replace."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator

from runner.engines.interface import MediaSpan
from runner.engines.tokenizer import Span
from runner.errors import InvalidRequest
from tutti_proto.generation_pb2 import Image, Message

# An image's tokens, with the spans within them; or a note to put in its place.
ImageLoader = Callable[[Image], tuple[list[int], list[MediaSpan]] | str]


def refuse_image(image: Image) -> str:
    raise InvalidRequest("Could not process image: this model reads only text.", "messages")


class ImagePlaceholders:
    """One request's. Each is digits, which no template alters, and random, so no text has them."""

    def __init__(self) -> None:
        self._prefix = f"{secrets.randbelow(10**24):024}"
        self._images: dict[str, Image] = {}

    def content(self, message: Message) -> str:
        text, start, parts = message.content, 0, []
        for image in message.images:
            placeholder = f"{self._prefix}{len(self._images):08}"
            self._images[placeholder] = image
            parts += [text[start : image.offset], placeholder]
            start = max(start, image.offset)
        return "".join([*parts, text[start:]])

    def split(self, spans: Iterable[Span]) -> Iterator[tuple[Span, Image | None]]:
        """Give each placeholder a span of its own, beside its image."""
        for span in spans:
            if self._images and self._prefix in span.text:
                for text in re.split(f"({self._prefix}[0-9]{{8}})", span.text):
                    yield Span(text, True), self._images.get(text)
            else:
                yield span, None
