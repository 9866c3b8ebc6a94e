"""Requests, tokenizers and renderers for tests of prompts."""

import json
from functools import cache
from pathlib import Path

import llama_cpp
from huggingface_hub import try_to_load_from_cache

from runner.engines.llamacpp import native
from runner.engines.llamacpp.tokenizer import LlamaTokenizer
from runner.engines.mlx.tokenizer import MlxTokenizer
from runner.models.convert import convert
from runner.models.metadata import read_metadata
from runner.models.profile import Profile
from runner.models.resolve import profile_of
from runner.prompts import Renderer
from runner.prompts.limits import MAX_RENDER_TOKENS, PromptLimits, TokenBound
from tests.support.models import SMOLLM, scripted_model
from tutti_proto import generation_pb2 as pb

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def model_path(name, engine):
    """`name` is a scripted format or SMOLLM."""
    if name != SMOLLM:
        return scripted_model(name, engine)
    folder = Path(try_to_load_from_cache(SMOLLM, "model.safetensors")).parent
    return folder if engine == "mlx" else convert(folder, "", SMOLLM)


@cache
def tokenizer_of(name, engine="mlx"):
    path = model_path(name, engine)
    return MlxTokenizer(path) if engine == "mlx" else gguf_tokenizer(path)


def gguf_tokenizer(path):
    """Loads the vocabulary alone, and keeps it until the tests end."""
    native.start()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), params)
    assert model, path
    return LlamaTokenizer(model)


@cache
def renderer_of(name, engine="mlx"):
    return Renderer(profile_of(read_metadata(model_path(name, engine))), tokenizer_of(name, engine))


@cache
def renderer_for(template, vocabulary="think", engine="mlx", **profile):
    return Renderer(Profile(template=template, **profile), tokenizer_of(vocabulary, engine))


def wide_limits():
    return PromptLimits(TokenBound([]), MAX_RENDER_TOKENS, 0)


def system(text):
    return pb.Message(role=pb.ROLE_SYSTEM, content=text)


def user(text, name=""):
    return pb.Message(role=pb.ROLE_USER, content=text, name=name)


def assistant(text="", *calls, reasoning=""):
    return pb.Message(role=pb.ROLE_ASSISTANT, content=text, calls=calls, reasoning=reasoning)


def call(call_id="c1", name="weather", arguments='{"city":"Oslo"}'):
    return pb.ToolCall(id=call_id, name=name, arguments=arguments)


def result(text, call_id="c1", name="weather"):
    return pb.Message(role=pb.ROLE_TOOL, content=text, call_id=call_id, name=name)


def tool(name="weather", description="The weather.", parameters=CITY):
    schema = "" if parameters is None else json.dumps(parameters)
    return pb.Tool(name=name, description=description, parameters=schema)


def chat(*messages, effort="", thinking=None, options=None, **fields):
    kwargs = json.dumps(options) if options else ""
    said = pb.Chat(messages=messages, effort=effort, thinking=thinking, template_kwargs=kwargs)
    return pb.Request(chat=said, **fields)
