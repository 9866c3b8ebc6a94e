"""Validates, renders and tokenizes a request. None of this runs on the engine's thread."""

from collections.abc import Collection

from runner.engines.tokenizer import Span
from runner.errors import InvalidRequest, PromptTooLong
from runner.generation import sampling
from runner.generation.embedding import EmbeddingRequest
from runner.generation.grammar.constraints import read_constraints
from runner.generation.model import LoadedModel
from runner.generation.request_state import RequestState
from runner.prompts import Renderer
from tutti_proto import generation_pb2 as pb


class InputProcessor:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._renderer = None
        if not model.profile.embedding_size:
            self._renderer = Renderer(model.profile, model.tokenizer)
            _ = model.compiler  # building it takes the GIL, so do it before any stream runs

    def render(self, request: pb.Request) -> pb.Rendered:
        if request.HasField("raw"):
            tokens = self._tokenize(request.raw, "prompt")
            text = self._model.decode(tokens).decode(errors="replace")
            return pb.Rendered(text=text, tokens=tokens)
        prompt = self._chat_renderer(request).render(request)
        return pb.Rendered(text=prompt.text, tokens=prompt.tokens)

    def embedding(self, request: pb.Request) -> EmbeddingRequest:
        if self._renderer:
            raise InvalidRequest(
                f"{request.model!r} generates text and has no embeddings; name an embedding model",
                "model",
            )
        inputs = [self._embeddable(raw, request.embed.truncate) for raw in request.embed.inputs]
        if not inputs or not all(inputs):
            raise InvalidRequest("input is empty; send some text to embed", "input")
        return EmbeddingRequest(request.id, inputs)

    def generation(self, request: pb.Request) -> tuple[pb.Accepted, RequestState]:
        renderer = self._chat_renderer(request)
        constraints = read_constraints(request)
        checkpoints: tuple[int, ...] = ()
        if request.HasField("resume"):
            accepted = self._resumed(request.resume)
        elif request.HasField("raw"):
            accepted = self._accept(request, self._tokenize(request.raw, "prompt"), "prompt")
        else:
            prompt = renderer.render(request)
            accepted = self._accept(request, prompt.tokens, "messages")
            accepted.opening, checkpoints = prompt.opening, prompt.checkpoints
        return accepted, RequestState(self._model, request, constraints, accepted, checkpoints)

    job = generation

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

    def _resumed(self, resume: pb.Resume) -> pb.Accepted:
        accepted = resume.accepted
        for tokens in (accepted.prompt, accepted.sampling.logit_bias):
            self._check_ids(tokens, "resume")
        length = len(accepted.prompt) + len(resume.generated)
        if length > self._model.context or len(resume.generated) < accepted.max_tokens:
            self._check_length(length, "messages")
        return accepted

    def _chat_renderer(self, request: pb.Request) -> Renderer:
        if self._renderer is None:
            raise InvalidRequest(
                f"{request.model!r} is an embedding model and cannot generate text; "
                "use it with /v1/embeddings",
                "model",
            )
        return self._renderer

    def _tokenize(self, raw: pb.RawPrompt, field: str) -> list[int]:
        if raw.tokens:
            self._check_ids(raw.tokens, field)
            return list(raw.tokens)
        tokens = self._model.tokenizer.encode([Span(raw.text)])
        return tokens if raw.bare else self._model.tokenizer.frame(tokens)

    def _embeddable(self, raw: pb.RawPrompt, truncate: bool) -> list[int]:
        tokenizer, context = self._model.tokenizer, self._model.context
        tokens = self._tokenize(raw, "input")
        if len(tokens) <= context:
            return tokens
        if not truncate:
            raise PromptTooLong(len(tokens), context, "input")
        if raw.tokens or raw.bare:
            return tokens[:context]
        # Keep the special tokens around the text: many models pool on the last one.
        text = tokenizer.encode([Span(raw.text)])
        return tokenizer.frame(text[: context - len(tokens)])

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
