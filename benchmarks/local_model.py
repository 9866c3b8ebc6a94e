"""A model in this process, driven a step at a time, with no threads or network in the way."""

import json

from runner.engines import load_engine
from runner.engines.interface import EngineSettings
from runner.generation.input_processor import InputProcessor
from runner.generation.model import LoadedModel
from runner.generation.request_state import RequestState
from runner.models.catalog import Catalog
from runner.models.files import fetch
from runner.models.resolve import resolve_profile
from runner.models.spec import parse_spec
from runner.scheduler.scheduler import Scheduler
from tutti_proto import generation_pb2 as pb

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class LocalModel:
    def __init__(self, source: str, engine: str, settings: EngineSettings) -> None:
        files = fetch(parse_spec(source, Catalog.load(), engine))
        self.engine = load_engine(engine, files.path, settings)
        self.scheduler = Scheduler(self.engine)
        self._processor = InputProcessor(LoadedModel(self.engine, resolve_profile(files)))

    def start(
        self, text: str, schema: object, max_tokens: int, sampling: pb.Sampling
    ) -> RequestState:
        request = pb.Request(
            chat=pb.Chat(messages=[pb.Message(content=text)]),
            response_schema="" if schema is None else json.dumps(schema),
            max_tokens=max_tokens,
            sampling=sampling,
        )
        _, state = self._processor.generation(request)
        self.scheduler.add(state)
        return state


def outcome(state: RequestState) -> tuple[str, pb.Finish]:
    updates = state.take_updates()
    if updates[-1].HasField("failure"):
        raise RuntimeError(updates[-1].failure.message)
    return "".join(update.content for update in updates), updates[-1].finish
