"""Validates, renders and tokenizes a request. None of this runs on the engine's thread."""

from collections.abc import Collection
from contextlib import suppress
from copy import copy
from functools import cache, partial

from runner.engines.tokenizer import Span
from runner.errors import InvalidRequest, PromptTooLong
from runner.generation import sampling
from runner.generation.embedding import EmbeddingRequest
from runner.generation.grammar.constraints import read_constraints
from runner.generation.grammar.gbnf_parser import Tokens
from runner.generation.images import ImageProcessor
from runner.generation.model import LoadedModel
from runner.generation.request_state import RequestState
from runner.generation.reranking import PairFormat
from runner.prompts import Prompt, Renderer
from runner.prompts.grammar import Constraints
from runner.prompts.limits import MAX_RENDER_TOKENS
from runner.prompts.truncation import choose_cut, shortened
from tutti_proto import generation_pb2 as pb

_CUT_WORD_TOKENS = 128  # the most tokens that cutting a text in the middle of a word can change
_MAX_CHARACTERS_PER_TOKEN = 256  # on average, in an input to embed
_MAX_INPUT_LENGTH = 2**20  # characters; WordPiece takes hundreds of bytes for each


class InputProcessor:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._renderer = None
        if model.profile.generates:
            self._renderer = Renderer(model.profile, model.tokenizer, model.context)
            _ = model.compiler  # building it takes the GIL, so do it before any stream runs

    def render(self, request: pb.Request) -> pb.Rendered:
        if request.HasField("raw"):
            tokens, _ = self._raw_prompt(request)
            pieces = [self._model.piece(token) for token in tokens]
            text = b"".join(pieces).decode(errors="replace")
            return pb.Rendered(text=text, tokens=tokens, pieces=pieces)
        prompt, _, _ = self._fit_chat(request)
        return pb.Rendered(text=prompt.text, tokens=prompt.tokens)

    def embedding(self, request: pb.Request) -> EmbeddingRequest:
        if not self._model.profile.embedding_size:
            does = "generates text" if self._renderer else "reranks"
            raise InvalidRequest(
                f"{request.model!r} {does} and has no embeddings; name an embedding model", "model"
            )
        inputs = [
            self._embeddable(raw, request.embed.truncate, self._model.context)
            for raw in request.embed.inputs
        ]
        if not inputs or not all(inputs):
            raise InvalidRequest("input is empty; send some text to embed", "input")
        return EmbeddingRequest(request.id, inputs)

    def reranking(self, request: pb.Request) -> EmbeddingRequest:
        model, truncate = self._model, request.embed.truncate
        if not model.profile.reranks:
            raise InvalidRequest(
                f"{request.model!r} cannot rerank; name a reranking model", "model"
            )
        pairs = PairFormat(model.tokenizer, model.profile.rerank_template, model.context)

        def encode(text: str) -> list[int]:
            return self._encode_start(Span(text, literal=True), model.context, truncate)[0]

        query = encode(request.embed.query)
        inputs = [pairs.join(query, encode(raw.text), truncate) for raw in request.embed.inputs]
        if not inputs:
            raise InvalidRequest("documents is empty; send some to rank", "documents")
        return EmbeddingRequest(request.id, inputs, scores=True)

    def generation(self, request: pb.Request) -> tuple[pb.Accepted, RequestState]:
        self._chat_renderer(request)  # refuses an embedding model
        if request.HasField("resume"):
            return self._resume(request)
        prompt = None
        scorable = request.HasField("raw") and request.HasField("top_logprobs")
        if request.prompt_logprobs and not scorable:
            raise InvalidRequest("Only a raw prompt can be scored, and with logprobs.", "echo")
        if request.HasField("raw"):
            tokens, truncated = self._raw_prompt(request)
            accepted = self._accept(request, tokens, "prompt")
            accepted.truncated, accepted.infill = truncated, request.raw.HasField("infill")
        else:
            prompt, warnings, cut = self._fit_chat(request)
            accepted = self._accept(request, prompt.tokens, "messages")
            accepted.opening, accepted.warnings[:] = prompt.opening, warnings
            accepted.truncated, accepted.cut = cut > 0, cut
            if any(message.images for message in request.chat.messages):
                accepted.system = self._model.profile.system
        if optional := {tool.name for tool in request.tools if tool.strict_if_possible}:
            # Schemas that compile one by one may still be too large or too slow together.
            with suppress(InvalidRequest):
                return accepted, self._start(request, accepted, prompt, optional)
        return accepted, self._start(request, accepted, prompt, set())

    def _fit_chat(self, request: pb.Request) -> tuple[Prompt, list[str], int]:
        """The prompt, its warnings, and where the chat was cut."""
        model, cut = self._model, 0
        render = cache(partial(self._render_chat, request, request.chat, model.profile.system))
        if request.chat.truncate:
            reply = self._token_limit(request)
            cut = choose_cut(
                request.chat, lambda at: len(render(at)[0].tokens), model.context, reply
            )
        return *render(cut), cut

    def _render_chat(
        self, request: pb.Request, chat: pb.Chat, system: str, cut: int
    ) -> tuple[Prompt, list[str]]:
        renderer = self._chat_renderer(request)
        if cut or not request.HasField("chat"):
            request = copy(request)
            request.chat.CopyFrom(shortened(chat, cut))
        self._check_tokens(request.chat.context, renderer.limit(request).tokens, "context")
        images = ImageProcessor(self._model.vision, request.cache_salt)
        return renderer.render(request, images, system), list(images.warnings)

    def _constraints(
        self, request: pb.Request, optional: set[str]
    ) -> tuple[Constraints, list[str]]:
        tokenizer, stops = self._model.tokenizer, tuple(self._model.stop_tokens)
        tokens = Tokens(tokenizer.markers, len(tokenizer.pieces), stops)
        return read_constraints(request, optional, tokens)

    def _token_limit(self, request: pb.Request) -> int:
        if request.HasField("max_tokens"):
            return request.max_tokens
        return max(self._model.profile.max_tokens or self._model.context, request.min_tokens)

    def _start(
        self, request: pb.Request, accepted: pb.Accepted, prompt: Prompt | None, optional: set[str]
    ) -> RequestState:
        constraints, warnings = self._constraints(request, optional)
        state = RequestState(self._model, request, constraints, accepted, prompt)
        functions = constraints.functions.items()
        accepted.enforced_tools.extend(n for n, f in functions if f.constrained and n in optional)
        accepted.warnings.extend(warnings)
        return state

    def _accept(self, request: pb.Request, prompt: list[int], field: str) -> pb.Accepted:
        limit = self._token_limit(request)
        if limit or len(prompt) != self._model.context:  # a prompt that is only scored may fill it
            self._check_length(len(prompt), field)
        self._check_ids(request.sampling.logit_bias, "logit_bias")
        profile, room = self._model.profile, self._model.context - len(prompt)
        budgeted = request.HasField("thinking_budget")
        return pb.Accepted(
            prompt=prompt,
            sampling=sampling.resolve(request.sampling, profile.sampling),
            max_tokens=min(limit, room),
            stop=() if request.stop else profile.stop,
            thinking_budget=request.thinking_budget if budgeted else profile.thinking_budget,
        )

    def _resume(self, request: pb.Request) -> tuple[pb.Accepted, RequestState]:
        accepted, generated, prompt = copy(request.resume.accepted), request.resume.generated, None
        if request.resume.HasField("chat"):  # it has images, which engines lay out differently
            prompt, _ = self._render_chat(
                request, request.resume.chat, accepted.system, accepted.cut
            )
            accepted.prompt[:] = prompt.tokens
        else:
            self._check_ids(accepted.prompt, "resume")
        self._check_ids(accepted.sampling.logit_bias, "resume")
        length = len(accepted.prompt) + len(generated)
        if length > self._model.context or len(generated) < accepted.max_tokens:
            self._check_length(length, "messages")
        constraints, _ = self._constraints(request, set(accepted.enforced_tools))
        return accepted, RequestState(self._model, request, constraints, accepted, prompt)

    def _chat_renderer(self, request: pb.Request) -> Renderer:
        if self._renderer is None:
            reranks = self._model.profile.reranks
            kind, route = ("a reranking", "rerank") if reranks else ("an embedding", "embeddings")
            raise InvalidRequest(
                f"{request.model!r} is {kind} model and cannot generate text; "
                f"use it with /v1/{route}",
                "model",
            )
        return self._renderer

    def _raw_prompt(self, request: pb.Request) -> tuple[list[int], bool]:
        """The tokens, and whether some of the text was left out."""
        raw, context = request.raw, self._model.context
        if not self._renderer:
            if len(raw.text) > _MAX_INPUT_LENGTH:
                raise _too_many_characters(raw.text, _MAX_INPUT_LENGTH)
            return self._embeddable(raw, truncate=False, limit=MAX_RENDER_TOKENS), False
        if raw.HasField("infill"):
            reply = max(min(self._token_limit(request), context // 4), 1)
            return self._model.infill.render(raw, context - reply)
        limits, parts = self._renderer.limit(request), raw.parts or [raw]
        limits.check((part.text for part in parts), "prompt")
        tokens: list[int] = []
        for part in parts:
            self._check_tokens(part.tokens, limits.tokens, "prompt")
            tokens += part.tokens or self._model.tokenizer.encode([_span(part, raw)])
            if len(tokens) > limits.tokens:
                raise PromptTooLong(len(tokens), limits.tokens, "prompt")
        return (tokens if _is_bare(raw) else self._model.tokenizer.frame(tokens)), False

    def _embeddable(self, raw: pb.RawPrompt, truncate: bool, limit: int) -> list[int]:
        tokens: list[int] = []
        length = 0
        for part in raw.parts or [raw]:
            if part.tokens:
                more, count = list(part.tokens[:limit]), len(part.tokens)
                self._check_ids(more, "input")
            else:
                more, count = self._encode_start(_span(part, raw), limit, truncate)
            tokens += more
            if (length := length + count) > limit:
                break
        # The special tokens around the text survive the cut: many models pool on the last one.
        framed = tokens if _is_bare(raw) else self._model.tokenizer.frame(tokens)
        added = len(framed) - len(tokens)
        if length + added > limit and not truncate:
            raise PromptTooLong(length + added, limit, "input")
        return self._model.tokenizer.frame(tokens[: limit - added]) if added else tokens[:limit]

    def _encode_start(self, span: Span, limit: int, truncate: bool) -> tuple[list[int], int]:
        """Tokenize a text only until it passes `limit`. Also returns about its whole length.

        No bound follows from its size, since WordPiece gives no token for white space.
        """
        text, enough = span.text, limit + _CUT_WORD_TOKENS
        sizes = {min(each * enough, _MAX_INPUT_LENGTH) for each in (8, _MAX_CHARACTERS_PER_TOKEN)}
        for size in sorted(sizes):
            tokens = self._model.tokenizer.encode([Span(text[:size], span.literal)])
            if len(text) <= size:
                return tokens, len(tokens)
            if len(tokens) > enough:
                return tokens, len(tokens) * len(text) // size
        if not truncate:
            raise _too_many_characters(text, size)
        return tokens, len(tokens)

    def _check_length(self, length: int, field: str) -> None:
        context = self._model.context
        if not length:
            raise InvalidRequest(f"{field} is empty; send some text to continue", field)
        if length >= context:
            # A prompt that fills the context exactly leaves no room for a reply.
            raise PromptTooLong(length, min(context, length - 1), field)

    def _check_tokens(self, tokens: Collection[int], limit: int, field: str) -> None:
        if len(tokens) > limit:
            raise PromptTooLong(len(tokens), limit, field)
        self._check_ids(tokens, field)

    def _check_ids(self, tokens: Collection[int], field: str) -> None:
        size = len(self._model.tokenizer.pieces)
        if (highest := max(tokens, default=0)) >= size:
            raise InvalidRequest(
                f"{field} has the token id {highest}; this model's ids are 0 to {size - 1}", field
            )


def _span(part: pb.RawPrompt, whole: pb.RawPrompt) -> Span:
    return Span(part.text, literal=part.plain or whole.plain)


def _is_bare(raw: pb.RawPrompt) -> bool:
    """A caller who begins with tokens has written the BOS, if the model is to have one."""
    return raw.bare or bool((raw.parts[0] if raw.parts else raw).tokens)


def _too_many_characters(text: str, limit: int) -> InvalidRequest:
    message = f"input is too long: {len(text)} characters > {limit} maximum; shorten it"
    return InvalidRequest(message, "input")
