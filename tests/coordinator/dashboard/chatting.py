"""A fake worker's side of a chat."""

import json

from tutti_proto import generation_pb2 as pb

GPT_OSS = {
    "reasons": True,
    "efforts": ["low", "medium", "high"],
    "default_effort": "medium",
    "calls_tools": True,
    "builtin_tools": ["web_search", "extract_page"],
}


def said(request):
    return [message.content for message in request.chat.messages]


def make_call(worker, name, reasoning="", **arguments):
    request = worker.accept()
    call = pb.ToolCall(name=name, arguments=json.dumps(arguments))
    worker.say(request, tokens=[1], reasoning=reasoning, calls=[call])
    worker.finish(request, pb.FINISH_REASON_TOOL_CALLS)
    return request


def exchange(tab, worker, question, answer):
    tab.send(question)
    request = worker.answer(content=answer)
    tab.wait_for_end()
    return request


def refuse(worker, message, kind=pb.FAILURE_KIND_INVALID):
    worker.say(request := worker.requests(), failure=pb.Failure(kind=kind, message=message))
    return request
