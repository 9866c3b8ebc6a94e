"""Drives a `Job` with no engine, for the families that no scripted model speaks."""

import json
import random
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tokenizers

from parsers import Format
from runner.engines.interface import Logprobs
from runner.engines.mlx.tokenizer import MlxTokenizer
from runner.engines.tokenizer import Span
from runner.generation.grammar.demands import read_demand
from runner.generation.job import Job
from runner.generation.model import Model
from runner.models.profile import Profile
from tests.support.scheduling import Answer
from tutti_proto import generation_pb2 as pb

STOP = "<|stop|>"
_WORDS = """analysis commentary final assistant to=functions.get_weather <|constrain|>json
{"name": "value", "arguments": {"city":"Oslo","days":[1,2]}} true false null
>" Sure <function=call> <parameter=text>\n\n thought"""


@cache
def puppet_model(reasoning=None, calls=None, *, spelled=False):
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
        engine = SimpleNamespace(tokenizer=MlxTokenizer(folder), context=4096, lexing="tokens")
    profile = Profile(stop_markers=(STOP,), reasoning_format=reasoning, call_format=calls)
    return Model(engine, profile)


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
    job = Job(model, request, read_demand(request), accepted)
    job.start()
    return job


def play(model, text, *, seed=0, **request):
    """A model that writes `text` until it is overruled or runs out, and then anything it may."""
    job = start(model, **request)
    spans = [text] if isinstance(text, str) else text
    wanted = [t for s in spans for t in ([s] if isinstance(s, int) else _encode(model, s))]
    script = b"".join(map(model.piece, wanted))
    dice = random.Random(seed)
    while not job.next.done:
        said = b"".join(map(model.piece, job.tokens[job.prompt_length :]))
        token = _wanted(model, wanted, len(said)) if script.startswith(said) else None
        token = model.tokenizer.markers[STOP] if token is None else token
        choices = None if job.next.mask is None else allowed(job.next.mask)
        if choices is not None and token not in choices:
            rest = script[len(said) :] if script.startswith(said) else b""
            fitting = [t for t in choices if rest.startswith(model.piece(t))]
            token = fitting[0] if fitting else _draw(model, choices, dice)
        job.accept(token, Logprobs(0.0, ()))
    answer = Answer().fold(job.take_news())
    answer.said = b"".join(map(model.piece, answer.tokens)).decode(errors="replace")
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


def _draw(model, choices, dice):
    """Random, with a taste for whatever ends a value."""
    ends = [t for t in choices if t in model.marker_ids or model.piece(t) in b'"}],\n']
    return dice.choice(ends if ends and dice.random() < 0.4 else choices)
