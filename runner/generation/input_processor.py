"""Checks a request and makes it ready to run. None of this needs the engine's thread."""

from collections.abc import Collection

from runner.engines.tokenizer import Span
from runner.errors import InvalidRequest, PromptTooLong
from runner.generation import sampling
from runner.generation.embedding import Embedding
from runner.generation.grammar.demands import read_demand
from runner.generation.model import LoadedModel
from runner.generation.request_state import RequestState
from runner.prompts import Renderer
from runner.prompts.framing.demand import Demand
from tutti_proto import generation_pb2 as pb


class InputProcessor:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._embeds = model.profile.embedding_size > 0
        self._renderer = None if self._embeds else Renderer(model.profile, model.tokenizer)
        if not self._embeds:
            _ = model.compiler  # building it holds the GIL, so it must not wait for a request

    def render(self, request: pb.Request) -> pb.Rendered:
        if request.HasField("raw"):
            tokens = self._tokenize(request.raw, "prompt")
            text = b"".join(map(self._model.piece, tokens)).decode(errors="replace")
            return pb.Rendered(text=text, tokens=tokens)
        prompt = self._chat_renderer(request).render(request)
        return pb.Rendered(text=prompt.text, tokens=prompt.tokens)

    def embedding(self, request: pb.Request) -> Embedding:
        if not self._embeds:
            raise InvalidRequest(
                f"{request.model!r} generates text and has no embeddings; name an embedding model",
                "model",
            )
        inputs = [self._embeddable(raw, request.embed.truncate) for raw in request.embed.inputs]
        if not inputs or not all(inputs):
            raise InvalidRequest("input is empty; send some text to embed", "input")
        return Embedding(request.id, inputs)

    def job(self, request: pb.Request) -> tuple[pb.Accepted, RequestState]:
        renderer = self._chat_renderer(request)
        demand = read_demand(request)
        if request.HasField("resume"):
            return request.resume.accepted, self._resume(request, demand)
        checkpoints: tuple[int, ...] = ()
        if request.HasField("raw"):
            field, accepted = "prompt", pb.Accepted(prompt=self._tokenize(request.raw, "prompt"))
        else:
            prompt = renderer.render(request)
            field, accepted = "messages", pb.Accepted(prompt=prompt.tokens, opening=prompt.opening)
            checkpoints = prompt.checkpoints
        self._check_room(len(accepted.prompt), field)
        self._check_ids(request.sampling.logit_bias, "logit_bias")
        self._settle(accepted, request)
        job = RequestState(self._model, request, demand, accepted, checkpoints)
        job.start()
        return accepted, job

    def _settle(self, accepted: pb.Accepted, request: pb.Request) -> None:
        profile = self._model.profile
        accepted.sampling.CopyFrom(sampling.resolve(request.sampling, profile.sampling))
        room = self._model.context - len(accepted.prompt)
        asked = request.max_tokens if request.HasField("max_tokens") else room
        accepted.max_tokens = min(asked, room)
        if request.HasField("thinking_budget"):
            accepted.thinking_budget = request.thinking_budget
        elif profile.thinking_budget is not None:
            accepted.thinking_budget = profile.thinking_budget

    def _resume(self, request: pb.Request, demand: Demand) -> RequestState:
        accepted, generated = request.resume.accepted, request.resume.generated
        for tokens in (accepted.prompt, accepted.sampling.logit_bias):
            self._check_ids(tokens, "resume")
        length = len(accepted.prompt) + len(generated)
        if length > self._model.context or len(generated) < accepted.max_tokens:
            self._check_room(length, "messages")
        job = RequestState(self._model, request, demand, accepted)
        job.start(generated)
        return job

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
        # The frame must survive the cut: many models pool on its last token.
        text = tokenizer.encode([Span(raw.text)])
        return tokenizer.frame(text[: context - len(tokens)])

    def _check_room(self, length: int, field: str) -> None:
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
