"""Validates, renders and tokenizes a request. None of this runs on the engine's thread."""

from collections.abc import Collection
from contextlib import suppress
from copy import copy

from runner.engines.tokenizer import Span
from runner.errors import InvalidRequest, PromptTooLong
from runner.generation import sampling
from runner.generation.embedding import EmbeddingRequest
from runner.generation.grammar.constraints import read_constraints
from runner.generation.images import ImageProcessor
from runner.generation.model import LoadedModel
from runner.generation.request_state import RequestState
from runner.prompts import Prompt, Renderer
from runner.prompts.limits import MAX_RENDER_TOKENS
from tutti_proto import generation_pb2 as pb

_CUT_WORD_TOKENS = 128  # the most tokens that cutting a text in the middle of a word can change
_MAX_CHARACTERS_PER_TOKEN = 256  # on average, in an input to embed
_MAX_INPUT_LENGTH = 2**20  # characters; WordPiece takes hundreds of bytes for each


class InputProcessor:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._renderer = None
        if not model.profile.embedding_size:
            self._renderer = Renderer(model.profile, model.tokenizer, model.context)
            _ = model.compiler  # building it takes the GIL, so do it before any stream runs

    def render(self, request: pb.Request) -> pb.Rendered:
        if request.HasField("raw"):
            tokens = self._raw_prompt(request)
            text = self._model.decode(tokens).decode(errors="replace")
            return pb.Rendered(text=text, tokens=tokens)
        prompt, _ = self._render_chat(request)
        return pb.Rendered(text=prompt.text, tokens=prompt.tokens)

    def embedding(self, request: pb.Request) -> EmbeddingRequest:
        if self._renderer:
            raise InvalidRequest(
                f"{request.model!r} generates text and has no embeddings; name an embedding model",
                "model",
            )
        inputs = [
            self._embeddable(raw, request.embed.truncate, self._model.context)
            for raw in request.embed.inputs
        ]
        if not inputs or not all(inputs):
            raise InvalidRequest("input is empty; send some text to embed", "input")
        return EmbeddingRequest(request.id, inputs)

    def generation(self, request: pb.Request) -> tuple[pb.Accepted, RequestState]:
        self._chat_renderer(request)  # refuses an embedding model
        if request.HasField("resume"):
            return self._resume(request)
        prompt = None
        if request.HasField("raw"):
            accepted = self._accept(request, self._raw_prompt(request), "prompt")
        else:
            prompt, warnings = self._render_chat(request)
            accepted = self._accept(request, prompt.tokens, "messages")
            accepted.opening, accepted.warnings[:] = prompt.opening, warnings
        if optional := {tool.name for tool in request.tools if tool.strict_if_possible}:
            # Schemas that compile one by one may still be too large or too slow together.
            with suppress(InvalidRequest):
                return accepted, self._start(request, accepted, prompt, optional)
        return accepted, self._start(request, accepted, prompt, set())

    def _render_chat(self, request: pb.Request) -> tuple[Prompt, list[str]]:
        images = ImageProcessor(self._model.vision, request.cache_salt)
        return self._chat_renderer(request).render(request, images), list(images.warnings)

    def _start(
        self, request: pb.Request, accepted: pb.Accepted, prompt: Prompt | None, optional: set[str]
    ) -> RequestState:
        constraints, warnings = read_constraints(request, optional)
        state = RequestState(self._model, request, constraints, accepted, prompt)
        functions = constraints.functions.items()
        accepted.enforced_tools.extend(n for n, f in functions if f.constrained and n in optional)
        accepted.warnings.extend(warnings)
        return state

    def _accept(self, request: pb.Request, prompt: list[int], field: str) -> pb.Accepted:
        self._check_length(len(prompt), field)
        self._check_ids(request.sampling.logit_bias, "logit_bias")
        profile, room = self._model.profile, self._model.context - len(prompt)
        budgeted = request.HasField("thinking_budget")
        return pb.Accepted(
            prompt=prompt,
            sampling=sampling.resolve(request.sampling, profile.sampling),
            max_tokens=min(request.max_tokens, room) if request.HasField("max_tokens") else room,
            thinking_budget=request.thinking_budget if budgeted else profile.thinking_budget,
        )

    def _resume(self, request: pb.Request) -> tuple[pb.Accepted, RequestState]:
        accepted, generated, prompt = copy(request.resume.accepted), request.resume.generated, None
        if request.resume.HasField("chat"):  # it has images, which engines lay out differently
            original = copy(request)
            original.chat.CopyFrom(request.resume.chat)
            prompt, _ = self._render_chat(original)
            accepted.prompt[:] = prompt.tokens
        else:
            self._check_ids(accepted.prompt, "resume")
        self._check_ids(accepted.sampling.logit_bias, "resume")
        length = len(accepted.prompt) + len(generated)
        if length > self._model.context or len(generated) < accepted.max_tokens:
            self._check_length(length, "messages")
        constraints, _ = read_constraints(request, set(accepted.enforced_tools))
        return accepted, RequestState(self._model, request, constraints, accepted, prompt)

    def _chat_renderer(self, request: pb.Request) -> Renderer:
        if self._renderer is None:
            raise InvalidRequest(
                f"{request.model!r} is an embedding model and cannot generate text; "
                "use it with /v1/embeddings",
                "model",
            )
        return self._renderer

    def _raw_prompt(self, request: pb.Request) -> list[int]:
        raw, tokenizer = request.raw, self._model.tokenizer
        if not self._renderer:
            if len(raw.text) > _MAX_INPUT_LENGTH:
                raise _too_many_characters(raw.text, _MAX_INPUT_LENGTH)
            return self._embeddable(raw, truncate=False, limit=MAX_RENDER_TOKENS)
        limits = self._renderer.limit(request)
        if len(raw.tokens) > limits.tokens:
            raise PromptTooLong(len(raw.tokens), limits.tokens, "prompt")
        if raw.tokens:
            self._check_ids(raw.tokens, "prompt")
            return list(raw.tokens)
        limits.check([raw.text], "prompt")
        tokens = tokenizer.encode([Span(raw.text)])
        return tokens if raw.bare else tokenizer.frame(tokens)

    def _embeddable(self, raw: pb.RawPrompt, truncate: bool, limit: int) -> list[int]:
        if raw.tokens:
            tokens, length = list(raw.tokens[:limit]), len(raw.tokens)
            self._check_ids(tokens, "input")
        else:
            tokens, length = self._encode_start(raw.text, limit, truncate)
        # The special tokens around the text survive the cut: many models pool on the last one.
        framed = tokens if raw.tokens or raw.bare else self._model.tokenizer.frame(tokens)
        added = len(framed) - len(tokens)
        if length + added > limit and not truncate:
            raise PromptTooLong(length + added, limit, "input")
        return self._model.tokenizer.frame(tokens[: limit - added]) if added else tokens[:limit]

    def _encode_start(self, text: str, limit: int, truncate: bool) -> tuple[list[int], int]:
        """Tokenize a text only until it passes `limit`. Also returns about its whole length.

        No bound follows from its size, since WordPiece gives no token for white space.
        """
        enough = limit + _CUT_WORD_TOKENS
        sizes = {min(each * enough, _MAX_INPUT_LENGTH) for each in (8, _MAX_CHARACTERS_PER_TOKEN)}
        for size in sorted(sizes):
            tokens = self._model.tokenizer.encode([Span(text[:size])])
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

    def _check_ids(self, tokens: Collection[int], field: str) -> None:
        size = len(self._model.tokenizer.pieces)
        if (highest := max(tokens, default=0)) >= size:
            raise InvalidRequest(
                f"{field} has the token id {highest}; this model's ids are 0 to {size - 1}", field
            )


def _too_many_characters(text: str, limit: int) -> InvalidRequest:
    message = f"input is too long: {len(text)} characters > {limit} maximum; shorten it"
    return InvalidRequest(message, "input")
