"""Reranking, in the shape of Jina and Cohere or, with `texts`, of Text Embeddings Inference."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from coordinator.api.context import RequestContext
from coordinator.api.endpoint import APIRouter
from coordinator.api.errors import invalid, required, unsupported
from coordinator.api.limits import MAX_EMBEDDING_INPUTS
from coordinator.api.llama_server.models import served_model
from coordinator.api.openai.embeddings import EmbeddingUsage
from coordinator.api.sampling import first_set
from tutti_proto.generation_pb2 import Embed, Embeddings, RawPrompt

router = APIRouter()


class Item(Struct):
    text: str | list[str] = ""
    image: Any = None
    video: Any = None


Documents = Annotated[list[str | Item], Meta(max_length=MAX_EMBEDDING_INPUTS)]


class RerankRequest(Struct):
    query: str | Item
    documents: Documents | None = None
    texts: Documents | None = None
    model: str | None = None
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None
    return_text: bool | None = None
    truncate: bool | None = None


class Document(Struct):
    text: str


class Result(Struct):
    index: int
    relevance_score: float
    document: Document | UnsetType = UNSET


class Reranked(Struct, tag_field="object", tag="list"):
    model: str
    results: list[Result]
    usage: EmbeddingUsage


class Rank(Struct):
    index: int
    score: float
    text: str | UnsetType = UNSET


@router.add("POST", "/v1/rerank", aliases=("/rerank", "/v1/reranking", "/reranking"))
async def rerank(ctx: RequestContext, body: RerankRequest) -> Reranked | list[Rank]:
    """Score documents against a query, and list them with the most relevant first."""
    model = served_model(ctx, body.model, lambda each: each.reranks)
    field = "texts" if body.documents is None and body.texts is not None else "documents"
    ctx.field_names = dict.fromkeys(("input", "documents"), field)
    given: list[str | Item] = required(first_set(body.documents, body.texts), field)
    texts = [_text(each, f"{field}[{index}]") for index, each in enumerate(given)]
    if not (query := _text(body.query, "query")).strip():
        raise invalid("query", "it is empty. Send the text to rank the documents for.")
    inputs = [RawPrompt(text=text) for text in texts]
    pairs = Embed(query=query, inputs=inputs, truncate=body.truncate is not False)
    # A search that found nothing has nothing to rank, which is no fault of the client's.
    result = await ctx.rerank(model, pairs) if texts else Embeddings()
    scores = result.scores
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    if field == "texts":
        return [Rank(i, scores[i], texts[i] if body.return_text else UNSET) for i in best]
    shown = body.return_documents
    results = [Result(i, scores[i], Document(texts[i]) if shown else UNSET) for i in best]
    return Reranked(model.name, results, EmbeddingUsage(result.prompt_tokens, result.prompt_tokens))


def _text(item: str | Item, field: str) -> str:
    if isinstance(item, str):
        return item
    if item.image or item.video:
        raise unsupported(field, "reranking images or video", "Send text.")
    return "".join(item.text)
