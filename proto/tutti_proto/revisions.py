"""Which of a request's fields older workers would ignore: those marked "Revision 1"."""

from tutti_proto.generation_pb2 import TASK_RERANK, Request

REVISION = 1


def newer_options(request: Request) -> list[str]:
    """Those that the request uses, by the names that clients know."""
    sampling, raws = request.sampling, [request.raw, *request.embed.inputs]
    used = {
        "grammar": request.grammar,
        "ignore_eos": request.ignore_eos,
        "min_tokens": request.min_tokens,
        "echo with logprobs": request.prompt_logprobs,
        "typical_p": sampling.HasField("typical_p") and sampling.typical_p != 1,
        "repeat_last_n": sampling.HasField("repeat_last_n"),
        "add_generation_prompt": request.chat.no_generation_prompt,
        "context": request.chat.context,
        "suffix": request.raw.HasField("infill"),
        "a prompt of both text and tokens": any(raw.parts for raw in raws),
        "parse_special": any(raw.plain for raw in raws),
        "reranking": request.task == TASK_RERANK,
    }
    return [name for name, value in used.items() if value]
