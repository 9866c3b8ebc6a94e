"""Loads a conversation's images and files.

Agents resend their history, so a refusal of anything in it would end the conversation for good.
Only what the user attached to the latest message is refused. All else becomes a note.
"""

import asyncio
import time
from collections.abc import Sequence
from functools import cached_property

from coordinator.api import limits
from coordinator.api.content import Attachment, Part, content_fields, note, unloaded_parts
from coordinator.api.files import File, FileReader, Kind, Unusable, declared_kind
from coordinator.cluster.cluster import Cluster
from coordinator.documents import read_pdf, read_text
from coordinator.errors import ApiError
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import ROLE_ASSISTANT, ROLE_SYSTEM, ROLE_USER, Chat, Image, Message
from tutti_proto.ipc import JobError

_MAX_WARNINGS = 10
_EXAMPLE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TOO_MANY = (
    f"only the latest {limits.MAX_ATTACHMENTS_READ} images, files and scanned pages are read. "
    "Send fewer."
)
_TOO_LARGE = (
    f"the attachments take over {limits.MAX_TOTAL_ATTACHMENT_BYTES >> 20} MiB. "
    "Send fewer or smaller ones."
)
_TOO_SLOW = f"the attachments took over {limits.MAX_ATTACHMENT_SECONDS} s to read. Send fewer."


class AttachmentLoader:
    """Loads one chat's attachments, the latest first, so that limits cost the oldest."""

    def __init__(self, cluster: Cluster, model: ModelInfo, files: FileReader, salt: str) -> None:
        self.warnings: list[str] = []
        self.size = 0
        self._cluster = cluster
        self._model = model
        self._files = files
        self._salt = salt
        self._count = 0
        self._deadline = time.monotonic() + limits.MAX_ATTACHMENT_SECONDS

    async def load(self, chat: Chat) -> None:
        latest = _latest_user_message(chat.messages)
        for index, message in reversed([(i, m) for i, m in enumerate(chat.messages) if m.images]):
            parts: list[Part] = []
            for part in reversed(list(unloaded_parts(message))):
                if isinstance(part, str):
                    parts.append(part)
                else:
                    required = index == latest and not part.earlier
                    parts += reversed(await self._load_or_note(part, message.role, required))
                    await asyncio.sleep(0)  # thousands of notes must not pause other streams
            message.ClearField("images")
            message.ClearField("content")
            message.MergeFrom(Message(**content_fields(reversed(parts))))

    async def _load_or_note(self, attachment: Attachment, role: int, required: bool) -> list[Part]:
        kind = declared_kind(attachment)
        blind = "a system message holds only text. Put it in a user's message."
        blind = blind if role == ROLE_SYSTEM else self._why_blind
        try:
            if kind == "image" and blind:
                raise Unusable(blind)
            self._spend(count=1)
            async with asyncio.timeout(self._deadline - time.monotonic()):
                file = await self._files.read(attachment)
                kind = file.kind
                loaded = await self._contents(file, blind, attachment.field)
            scans = sum(isinstance(part, bytes) for part in loaded)
            size = sum(len(part.encode() if isinstance(part, str) else part) for part in loaded)
            self._spend(count=max(scans - 1, 0), size=size)
        except (Unusable, JobError, TimeoutError) as error:
            problem = _TOO_SLOW if isinstance(error, TimeoutError) else str(error)
            return [self._refuse_or_note(kind, attachment.field, problem, required)]
        flags = {"required": required, "from_pdf": kind == "PDF"}
        return [
            p if isinstance(p, str) else Image(data=p, low_detail=attachment.low_detail, **flags)
            for p in loaded
        ]

    async def _contents(self, file: File, blind: str, field: str) -> Sequence[str | bytes]:
        """Texts and images. `blind` says why there can be no image, or is empty."""
        if file.kind == "file":
            return [await read_text(file.data, file.charset, self._salt)]
        if file.kind == "image":
            if blind:
                raise Unusable(blind)
            return [file.data]
        pages = await read_pdf(file.data, 0 if blind else limits.MAX_ATTACHMENTS_READ, self._salt)
        scans = sum(page.scanned for page in pages)
        if not any(page.text or page.image for page in pages):
            raise Unusable(f"it is a scan, and {blind}" if scans else "it is blank")
        if scans and blind:
            self._warn(f"{scans} scanned page(s) of the PDF in {field} were left out: {blind}")
        parts: list[str | bytes] = []
        for number, page in enumerate(pages, 1):
            parts += [f"[Page {number}]" if len(pages) > 1 else "", page.text]
            if page.scanned:
                parts.append(page.image or note("scanned page", blind.partition(". ")[0]))
        return parts

    def _spend(self, count: int, size: int = 0) -> None:
        if self._count + count > limits.MAX_ATTACHMENTS_READ:
            raise Unusable(_TOO_MANY)
        if self.size + size > limits.MAX_TOTAL_ATTACHMENT_BYTES:
            raise Unusable(_TOO_LARGE)
        self._count += count
        self.size += size

    def _refuse_or_note(self, kind: Kind, field: str, problem: str, required: bool) -> str:
        cause, _, cure = problem.partition(". ")
        cause = cause.rstrip(".")
        # Claude Code drops the attachment and goes on only after these first words.
        message = f"Could not process {kind} in {field}: {cause}. {cure or 'Replace or remove it.'}"
        if required:
            code = "invalid_image" if kind == "image" else "invalid_file"
            raise ApiError(400, message, field=field, code=code) from None
        self._warn(message)
        return note(kind, cause)

    def _warn(self, message: str) -> None:
        if len(self.warnings) < _MAX_WARNINGS and message not in self.warnings:
            self.warnings.append(message)

    @cached_property
    def _why_blind(self) -> str:
        # Until a node has described the model, its worker is left to decide.
        if self._model.vision or not self._cluster.registry.known(self._model.name):
            return ""
        seeing = [model.name for model in self._cluster.models() if model.vision]
        cure = f"Use a model that can see: {', '.join(seeing)}."
        if not seeing:
            cure = f"No model here can see: start one, such as `runner --model {_EXAMPLE_MODEL}`."
        return f"this model reads only text. {cure}"


def _latest_user_message(messages: Sequence[Message]) -> int | None:
    """Its index, unless a reply or a result follows it. A prefill or a system message may."""
    for index in reversed(range(len(messages))):
        role, is_last = messages[index].role, index == len(messages) - 1
        is_prefill = role == ROLE_ASSISTANT and is_last and not messages[index].calls
        if role != ROLE_SYSTEM and not is_prefill:
            return index if role == ROLE_USER else None
    return None
