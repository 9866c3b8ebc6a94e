"""Requests and their results in this process: on a real engine, or on a fake model."""

import json
import random
import tempfile
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import tokenizers

from parsers import Format
from runner.engines import load_engine
from runner.engines.interface import EngineSettings, Logprobs
from runner.engines.mlx.tokenizer import MlxTokenizer
from runner.engines.tokenizer import Span
from runner.generation.engine_core import EngineCore
from runner.generation.grammar.constraints import read_constraints
from runner.generation.grammar.gbnf_parser import Tokens
from runner.generation.model import LoadedModel
from runner.generation.request_state import RequestState
from runner.models.catalog import Catalog
from runner.models.files import ModelFiles, fetch
from runner.models.profile import Profile
from runner.models.resolve import resolve_profile
from runner.models.spec import parse_spec
from tests.scripted.check import json_or_text, request_for
from tests.support.models import script_lengths
from tutti_proto import generation_pb2 as pb

TIMEOUT = 120
FINISHES = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
    pb.FINISH_REASON_REPETITION: "length",
}
CHOICES = {"none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}


@dataclass(eq=False)
class Answer:
    """An output queue, and the fold of all updates put in it."""

    update: pb.Update = field(default_factory=pb.Update)
    reasoning: str = ""
    content: str = ""
    messages: int = 0
    pieces: list = field(default_factory=list)
    _queue: SimpleQueue = field(default_factory=SimpleQueue)

    def __call__(self, updates):
        self._queue.put(updates)

    def __getattr__(self, name):
        return getattr(self.update, name)

    @property
    def end(self):
        return self.update.WhichOneof("end")

    def until(self, condition):
        while not condition(self):
            assert not self.end, self.update
            self.fold(self._queue.get(timeout=TIMEOUT))
        return self

    def whole(self):
        return self.until(lambda answer: answer.end)

    def fold(self, updates):
        self.messages += 1
        for update in updates:
            assert not self.end, "an update came after the end"
            self.reasoning += update.reasoning
            self.content += update.content
            self.pieces += [update.call_piece] * update.HasField("call_piece")
            self.update.MergeFrom(update)
        return self

    @property
    def seen(self):
        """In the terms of a case's `expect`."""
        assert self.end == "finish", self.update
        calls = [{"name": c.name, "arguments": json_or_text(c.arguments)} for c in self.calls]
        looped = self.finish.reason == pb.FINISH_REASON_REPETITION
        return {
            "reasoning": self.reasoning,
            "content": self.content,
            "content_json": json_or_text(self.content),
            "tool_calls": calls,
            "finish": FINISHES[self.finish.reason],
            "stop_reason": "repetition" if looped else None,
        }


class Served:
    def __init__(self, engine_name, path, **settings):
        self.profile = resolve_profile(ModelFiles("model", path))
        settings = EngineSettings(**{"threads": 1, "slots": 4, "context": 2048} | settings)
        loaded = Future()
        self._thread = threading.Thread(
            target=self._run, args=(engine_name, path, settings, loaded), daemon=True
        )
        self._thread.start()
        loaded.result(TIMEOUT)

    def _run(self, engine_name, path, settings, loaded):
        try:
            self.engine = load_engine(engine_name, path, settings)
            self.core = EngineCore(self.engine, self.profile)
        except BaseException as error:
            return loaded.set_exception(error)
        loaded.set_result(None)
        self.core.run()
        self.engine.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.core.stop()
        self._thread.join(TIMEOUT)

    def submit(self, request):
        answer = Answer()
        self.core.submit(request, answer)
        return answer

    def ask(self, request):
        return self.submit(request).whole()


def hub_model(repo, engine):
    return fetch(parse_spec(repo, Catalog.load(), engine)).path


def chat(text, *, effort="", schema=None, temperature=0, max_tokens=200, **fields):
    fields.setdefault("sampling", pb.Sampling(temperature=temperature, seed=1))
    return pb.Request(
        chat=pb.Chat(messages=[pb.Message(content=text)], effort=effort),
        response_schema="" if schema is None else json.dumps(schema),
        max_tokens=max_tokens,
        **fields,
    )


def tool(name, parameters=None, strict=False):
    written = "" if parameters is None else json.dumps(parameters)
    return pb.Tool(name=name, parameters=written, strict=strict)


def closed(**properties):
    """An object with just these keys."""
    schema = {"type": "object", "properties": properties}
    return schema | {"required": list(properties), "additionalProperties": False}


def case_request(case, scripts):
    """What the coordinator would make of a script's Chat Completions body."""
    body = request_for(case, "", script_lengths(case["format"], scripts))
    functions = [entry["function"] for entry in body.get("tools", [])]
    stop, choice = body.get("stop", []), body.get("tool_choice", "auto")
    named = choice["function"]["name"] if isinstance(choice, dict) else ""
    request = chat(
        body["messages"][-1]["content"],
        effort=body.get("reasoning_effort", ""),
        schema=body.get("response_format", {}).get("json_schema", {}).get("schema"),
        max_tokens=body["max_tokens"],
        stop=[stop] if isinstance(stop, str) else stop,
        thinking_budget=body.get("thinking_token_budget"),
        tools=[tool(f["name"], f.get("parameters"), f.get("strict")) for f in functions],
        tool_choice=CHOICES.get("required" if named else choice, pb.TOOL_CHOICE_AUTO),
        tool_name=named,
        single_call=body.get("parallel_tool_calls") is False,
    )
    request.chat.template_kwargs = json.dumps(body.get("chat_template_kwargs", {}))
    return request


def resumed(request, answer, count):
    """The request that goes on from the first `count` tokens of an answer."""
    again = pb.Request()
    again.CopyFrom(request)
    again.resume.CopyFrom(pb.Resume(accepted=answer.accepted, generated=answer.tokens[:count]))
    return again


STOP = "<|stop|>"
_WORDS = """analysis commentary final assistant to=functions.get_weather <|constrain|>json
{"name": "value", "arguments": {"city":"Oslo","days":[1,2]}} true false null
>" Sure <function=call> <parameter=text>\n\n thought"""


@cache
def fake_model(reasoning=None, calls=None, *, spelled=False):
    """With `spelled`, the vocabulary has no token for the format's markers."""
    output = Format(reasoning, calls)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = bytewise(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=bytewise.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([_WORDS], trainer)
    tokenizer.add_special_tokens([STOP, *output.stop_markers])
    tokenizer.add_tokens([] if spelled else sorted(output.markers))
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(str(Path(folder) / "tokenizer.json"))
        engine = SimpleNamespace(
            tokenizer=MlxTokenizer(folder), context=4096, lexing="tokens", vision=None
        )
    profile = Profile(stop_markers=(STOP,), reasoning_format=reasoning, call_format=calls)
    return LoadedModel(engine, profile)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def start(model, *, opening="turn", prompt="", schema=None, budget=None, **fields):
    request = pb.Request(response_schema="" if schema is None else json.dumps(schema), **fields)
    accepted = pb.Accepted(
        prompt=model.tokenizer.encode([Span(STOP + prompt)]),
        max_tokens=fields.get("max_tokens", 3000),
        opening=opening,
        thinking_budget=budget,
    )
    tokens = Tokens(model.tokenizer.markers, len(model.tokenizer.pieces), tuple(model.stop_tokens))
    return RequestState(model, request, read_constraints(request, (), tokens)[0], accepted)


def play(model, text, *, seed=0, **request):
    """A model that writes `text` until a mask forbids it, and then samples at random."""
    state = start(model, **request)
    spans = [text] if isinstance(text, str) else text
    wanted = [t for s in spans for t in ([s] if isinstance(s, int) else _encode(model, s))]
    script = model.decode(wanted)
    rng = random.Random(seed)
    answer = Answer().fold(state.take_updates())
    while not state.next.done:
        said = model.decode(state.tokens[state.prompt_length :])
        token = _wanted(model, wanted, len(said)) if script.startswith(said) else None
        token = model.tokenizer.markers[STOP] if token is None else token
        choices = None if state.next.mask is None else allowed(state.next.mask)
        if choices is not None and token not in choices:
            rest = script[len(said) :] if script.startswith(said) else b""
            fitting = [t for t in choices if rest.startswith(model.piece(t))]
            token = fitting[0] if fitting else _sample(model, choices, rng)
        state.accept(token, Logprobs(0.0, ()))
        answer.fold(state.take_updates())
    answer.said = model.decode(answer.tokens).decode(errors="replace")
    return answer


def _encode(model, text):
    return model.tokenizer.encode([text if isinstance(text, Span) else Span(text)])


def _wanted(model, tokens, offset):
    """The script's token at this byte, or its next byte if forced tokens were split otherwise."""
    for token in tokens:
        piece = model.piece(token)
        if offset < len(piece):
            return model.tokenizer.pieces.index(piece[offset : offset + 1]) if offset else token
        offset -= len(piece)
    return None


def _sample(model, choices, rng):
    """Random, but favours tokens that end a value."""
    ends = [t for t in choices if t in model.marker_ids or model.piece(t) in b'"}],\n']
    return rng.choice(ends if ends and rng.random() < 0.4 else choices)
