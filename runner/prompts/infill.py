"""Prompts to fill in the middle, laid out as llama-server does."""

from collections.abc import Iterator, Sequence

from runner.engines.tokenizer import Span, Tokenizer
from runner.errors import InvalidRequest
from tutti_proto.generation_pb2 import InfillFile, RawPrompt

# The spellings that llama.cpp knows, a family to a row.
_FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<PRE>", "<SUF>", "<MID>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
)
_REPOSITORY = ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>")
_FILE = ("<|file_sep|>", "<|plamo:file_separator|>")
_ENDS = ("<EOT>", "▁<EOT>", "[EOT]", "<fim-pad>", "<fim_pad>", "<PAD>", "<file_sep>")

_CHARACTERS_PER_TOKEN = 16  # text beyond so many for each token of room is cut unread
_FILE_STEP = 64  # tokens by which a file is cut, so that typing seldom moves the prompt's start


class InfillRenderer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        found = (self._ids(family) for family in _FAMILIES)
        self._markers = next((ids for ids in found if len(ids) == 3), [])
        self._repository, self._file = self._ids(_REPOSITORY)[:1], self._ids(_FILE)[:1]
        self.supported = bool(self._markers)
        # Code has no markers, so any that the model writes means that it has left the gap.
        self.stops = tokenizer.control.union(
            self._markers, self._repository, self._file, self._ids(_ENDS)
        )

    def render(self, raw: RawPrompt, limit: int) -> tuple[list[int], bool]:
        """A prompt of at most `limit` tokens, and whether any text was cut for that."""
        if not self.supported:
            raise InvalidRequest(
                "This model cannot fill in the middle: its vocabulary has no markers for that, "
                "such as <|fim_prefix|>. Leave out the suffix, or serve a code model.",
                "suffix",
            )
        start = [] if raw.bare else self._tokenizer.frame([])[:1]
        start += self._header(self._repository, "myproject")
        current = self._header(self._file, "filename")
        room = max(limit - len(start) - len(current) - len(self._markers), 1)
        length = room * _CHARACTERS_PER_TOKEN
        before, after = self._encode(raw.text[-length:]), self._encode(raw.infill.suffix[:length])
        cut = max(len(raw.text), len(raw.infill.suffix)) > length or len(before + after) > room
        # The prefix has three quarters of the room, and each side takes what the other leaves.
        after = after[: max(room // 4, room - len(before))]
        before = before[max(len(before) + len(after) - room, 0) :]
        files, files_cut = self._files(raw.infill.files, room - len(before) - len(after))
        prefix, suffix, middle = self._markers
        return [*start, *files, *current, prefix, *before, suffix, *after, middle], cut or files_cut

    def _files(self, files: Sequence[InfillFile], room: int) -> tuple[list[int], bool]:
        """The last files that fit. The first of them may lose its start."""
        kept: list[list[int]] = []
        cut = False
        for header, text in self._from_last(files):
            room -= len(header)
            length = max(room, 1) * _CHARACTERS_PER_TOKEN
            tokens = self._encode(text[-length:])
            if cut := len(text) > length or len(tokens) > room:
                if (count := room - room % _FILE_STEP) > 0:
                    kept.append(header + tokens[-count:])
                break
            kept.append(header + tokens)
            room -= len(tokens)
        return [token for file in reversed(kept) for token in file], cut

    def _from_last(self, files: Sequence[InfillFile]) -> Iterator[tuple[list[int], str]]:
        for file in reversed(files):
            header = self._header(self._file, file.name[-256:] or "tmp")
            yield header or self._encode("\n\n--- snippet ---\n\n"), file.text

    def _header(self, marker: list[int], name: str) -> list[int]:
        return marker and marker + self._encode(f"{name}\n")

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode([Span(text, literal=True)])

    def _ids(self, texts: Sequence[str]) -> list[int]:
        return [self._tokenizer.markers[text] for text in texts if text in self._tokenizer.markers]
