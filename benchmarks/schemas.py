"""Whether a real model's replies satisfy their schemas, at temperature 1 with no other filter."""

import json
from itertools import product

import click
import jsonschema

from benchmarks.local_model import SMOLLM, LocalModel, outcome
from runner.engines import ENGINES
from runner.engines.interface import EngineSettings
from runner.generation.request_state import RequestState
from tests.support.schemas import SCHEMAS
from tutti_proto import generation_pb2 as pb

PROMPT = "Make up one short example, as JSON."


@click.command(help=__doc__)
@click.option("--model", default=SMOLLM)
@click.option("--engine", type=click.Choice(ENGINES), default="llamacpp")
@click.option("--every", default=1, help="Take only every n-th schema.")
@click.option("--seeds", default=3, help="Replies for each schema.")
@click.option("--max-tokens", default=256)
@click.option("--threads", type=int)
def main(model: str, engine: str, every: int, seeds: int, max_tokens: int, threads: int) -> None:
    local = LocalModel(model, engine, EngineSettings(slots=8, context=2048, threads=threads))
    names = list(SCHEMAS)[::every]
    waiting = list(product(names, range(seeds)))
    running: dict[RequestState, str] = {}
    finished: list[str] = []
    invalid = 0
    while waiting or running:
        while waiting and len(running) < local.engine.slots:
            name, _ = waiting.pop()
            sampling = pb.Sampling(temperature=1, top_k=0, top_p=1, min_p=0, seed=len(waiting))
            running[local.start(PROMPT, SCHEMAS[name], max_tokens, sampling)] = name
        local.scheduler.step()
        for state in [state for state in running if state.next.done]:
            name, (content, finish) = running.pop(state), outcome(state)
            if finish.reason != pb.FINISH_REASON_STOP:
                print(f"cut      {name}")
                continue
            finished.append(name)
            if fault := _fault(content, SCHEMAS[name]):
                invalid += 1
                print(f"INVALID  {name}: {content!r}: {fault}")
    print(f"{engine}: {len(names) * seeds} replies to {len(names)} schemas")
    print(f"{len(finished)} finished, for {len(set(finished))} schemas; {invalid} are invalid")
    raise SystemExit(bool(invalid))


def _fault(content: str, schema: dict[str, object]) -> str:
    try:
        jsonschema.validate(json.loads(content), schema)
    except (ValueError, jsonschema.ValidationError) as error:
        return str(error).partition("\n")[0]
    return ""


if __name__ == "__main__":
    main()
