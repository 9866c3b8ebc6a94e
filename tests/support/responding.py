"""Asks for responses through the `openai` library, from a stand-in worker."""

import json

from tests.support.dialects import openai_client
from tests.support.response_streams import final_response
from tests.support.stand_in import ACCEPT, finish
from tutti_proto.generation_pb2 import Role

PATH = "/v1/responses"


class Responder:
    def __init__(self, server, worker):
        self.server, self.worker = server, worker
        self.responses = openai_client(server.url).responses

    def will(self, *rounds):
        """The worker answers each later request with the next list of updates, then the last."""
        first = len(self.worker.requests)
        scripts = [[ACCEPT, *steps, *_ending(steps)] for steps in rounds]
        self.worker.script = _Turns(lambda: len(self.worker.requests) - first - 1, scripts)

    def create(self, input="Hello", stream=False, **body):
        """The response as a dictionary, with it and all of its events held to OpenAI's types."""
        body |= {"model": self.worker.model, "input": input}
        reply = self.responses.create(stream=stream, extra_body=body)
        return final_response([event.to_dict() for event in reply]) if stream else reply.to_dict()

    def post(self, input="Hello", headers=None, **body):
        body |= {"model": self.worker.model, "input": input}
        return self.server.http.post(PATH, json=body, headers=headers)

    @property
    def request(self):
        return self.worker.requests[-1]

    def messages(self):
        """What the worker last got: for each message its role, then the fields that are set."""
        return [
            (
                Role.Name(message.role).removeprefix("ROLE_").lower(),
                *filter(None, (message.name, message.reasoning, message.content)),
                *(f"{call.name}({call.arguments})" for call in message.calls),
            )
            for message in self.request.chat.messages
        ]


class _Turns:
    def __init__(self, turn, scripts):
        self._turn, self._scripts = turn, scripts

    def __iter__(self):
        return iter(self._scripts[min(self._turn(), len(self._scripts) - 1)])


def _ending(steps):
    updates = [step for step in steps if not callable(step)]
    if updates and updates[-1].WhichOneof("end"):
        return []
    return [finish("TOOL_CALLS" if any(update.calls for update in updates) else "STOP")]


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


def user(text):
    return {"role": "user", "content": text}


def kinds(response):
    return [item["type"] for item in response["output"]]


def events_in(response):
    lines = response.text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
