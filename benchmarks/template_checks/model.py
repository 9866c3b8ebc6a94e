"""A model that is only a template: its vocabulary is bytes, and the markers that it names."""

import re

from parsers import CALL_FORMATS, REASONING_FORMATS
from runner.engines.vocabulary import Added, Vocabulary
from runner.models.metadata import ModelMetadata
from runner.models.resolve import profile_of
from runner.prompts import Renderer

SPECIAL = re.compile(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\[|｜DSML｜")
TAG = re.compile(r"<[^<>]+>|\[.+\]")  # other markers are several tokens
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


class ByteTokenizer(Vocabulary):
    def __init__(self, special: set[str], plain: set[str]) -> None:
        # The lone "▁" shows that bytes are written as SentencePiece writes them.
        texts = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *sorted(special | plain)]
        added = {i: Added(text in special) for i, text in enumerate(texts) if i > 256}
        super().__init__(texts, added)

    def _native(self, text: str, *, special: bool = False, framed: bool = False) -> list[int]:
        return list(text.encode())


class TemplateModel:
    def __init__(self, template: str) -> None:
        special = {*SPECIAL.findall(template), *TOKENS.values()}
        formats = [*REASONING_FORMATS.values(), *CALL_FORMATS.values()]
        declared = {marker for syntax in formats for marker in syntax.markers}
        plain = {marker for marker in declared if marker in template and TAG.fullmatch(marker)}
        if "<|channel|>" in special:
            plain |= set(REASONING_FORMATS["harmony"].markers)
        self.tokenizer = ByteTokenizer(special, plain)
        self.profile = profile_of(
            ModelMetadata(
                template=template,
                template_tokens=TOKENS,
                markers=frozenset(special | plain),
                control=frozenset(special),
                stops=frozenset(["</s>"]),
            )
        )
        self.render = Renderer(self.profile, self.tokenizer).render
