"""How a query and a document become one input of a reranking model."""

import re

from runner.engines.tokenizer import Span, Tokenizer
from runner.errors import PromptTooLong

_PLACES = re.compile(r"(\{query\}|\{document\})")


class PairFormat:
    def __init__(self, tokenizer: Tokenizer, template: str, context: int) -> None:
        self._context = context
        if template:
            self._parts = [
                part if _PLACES.fullmatch(part) else tokenizer.encode([Span(part, literal=False)])
                for part in _PLACES.split(template)
            ]
        else:
            frame = tokenizer.frame([])
            start, end = frame[:1], frame[1:]
            # RoBERTa's family closes the query and opens the document, both with its end marker.
            between = end * 2 if end == [tokenizer.markers.get("</s>")] else end
            self._parts = [start, "{query}", between, "{document}", end]
        self._added = sum(len(part) for part in self._parts if isinstance(part, list))

    def join(self, query: list[int], document: list[int], truncate: bool) -> list[int]:
        """Over the context, the longer of the two loses its end, as in sentence-transformers."""
        room = max(self._context - self._added, 0)
        if (length := len(query) + len(document)) > room:
            if not truncate:
                raise PromptTooLong(length + self._added, self._context, "documents")
            half = (room + (len(query) > len(document))) // 2
            query = query[: max(half, room - len(document))]
            document = document[: room - len(query)]
        texts = {"{query}": query, "{document}": document}
        return [t for part in self._parts for t in (texts[part] if isinstance(part, str) else part)]
