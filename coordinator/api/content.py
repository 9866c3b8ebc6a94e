"""A message's content: text, with images and files at places in it.

Dialects translate without I/O. So an attachment first takes its place in `Message.images` as a
reference, which `attachments.py` then replaces with an image, text or a note.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import msgspec

from coordinator.api.errors import unsupported
from coordinator.errors import ApiError
from tutti_proto.generation_pb2 import Image, Message


class Attachment(msgspec.Struct):
    field: str  # its path in the body
    source: str | None  # base64, a data URL or a web address; None for a provider's file id
    is_image: bool
    media_type: str = ""
    low_detail: bool = False
    earlier: bool = False  # its message has been merged with a later one


Part = str | Attachment | Image | None


def join_parts(texts: Iterable[str | None]) -> str:
    return "\n".join(text for text in texts if text)


def content_fields(parts: Iterable[Part]) -> dict[str, Any]:
    """A Message's `content` and `images`. As in llama-server, no newline goes around an image."""
    texts: list[str] = []
    images, length = [], 0
    for is_text, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        group: list[Any] = list(run)
        if is_text:
            texts.append(join_parts(group))
            length += len(texts[-1])
            continue
        for part in group:
            image = part if isinstance(part, Image) else Image(data=msgspec.msgpack.encode(part))
            image.offset = length
            images.append(image)
    return {"content": "".join(texts), "images": images}


def unloaded_parts(message: Message) -> Iterator[str | Attachment]:
    content, start = message.content, 0
    for image in message.images:
        yield content[start : image.offset]
        yield msgspec.msgpack.decode(image.data, type=Attachment)
        start = image.offset
    yield content[start:]


def only_text(parts: Iterable[Part]) -> str:
    """For the model's own turns, in which no template has a place for an attachment."""
    left_out = note("attachment", "it was in a reply")
    return join_parts(part if isinstance(part, str | None) else left_out for part in parts)


def note(kind: str, cause: str) -> str:
    return f"[This {kind} was left out: {cause}.]"


def unreadable_part(field: str, kind: str) -> ApiError:
    return unsupported(field, f"{kind!r:.60} content", "Send text, an image or a document.")
