"""One Responses request, checked, and what it asks of a worker in each round."""

from collections.abc import Sequence
from dataclasses import dataclass

from coordinator.api.exchange import Exchange
from coordinator.api.responses.archive import archive_for
from coordinator.api.responses.history import History, read_history
from coordinator.api.responses.ids import Ids
from coordinator.api.responses.items import Item
from coordinator.api.responses.messages import plain_messages, without_oldest_turns
from coordinator.api.responses.request import ResponseRequest, request_for
from coordinator.api.responses.specs import ToolChoice
from coordinator.api.responses.toolbox import Toolbox
from coordinator.api.tools import ToolMode
from tutti_proto.cluster_pb2 import ModelInfo
from tutti_proto.generation_pb2 import Message, Request


@dataclass
class Plan:
    body: ResponseRequest
    model: ModelInfo
    ids: Ids
    history: History
    toolbox: Toolbox
    cuts: int = 0  # how often the oldest turns have been dropped

    @classmethod
    async def of(cls, exchange: Exchange, body: ResponseRequest) -> "Plan":
        services, ids, given = exchange.services, Ids(), body.input_items()
        model = exchange.model(body.model)
        history = await read_history(
            archive_for(services), exchange.caller, body.previous_response_id, given, ids
        )
        toolbox = Toolbox(body.tools or (), history.items, services.settings.hosted_search)
        return cls(body, model, ids, history, toolbox)

    def request(self, output: Sequence[Item] = (), spent: int = 0, web: bool = True) -> Request:
        """`output` is what earlier rounds gave, for `spent` tokens."""
        body = self.body
        left = body.max_output_tokens and body.max_output_tokens - spent
        request = request_for(body, self.model, self._messages(output), left)
        choice = body.tool_choice or "auto"
        self.toolbox.offer(
            request, _relaxed(choice) if output else choice, body.parallel_tool_calls, web
        )
        return request

    def shorten(self, output: Sequence[Item]) -> bool:
        """Leave out more of the history from now on, if the request allows it and there is any."""
        if self.body.truncation != "auto" or not without_oldest_turns(self._messages(output)):
            return False
        self.cuts += 1
        return True

    def _messages(self, output: Sequence[Item]) -> list[Message]:
        conversation = [*self.history.items, *output]
        messages = plain_messages(self.body.instructions, conversation, self.history.lookups)
        for _ in range(self.cuts):
            messages = without_oldest_turns(messages) or messages
        return messages


def _relaxed(choice: ToolMode | ToolChoice) -> ToolMode | ToolChoice:
    """A search has met the demand for a call, and the model must be free to answer."""
    if isinstance(choice, ToolChoice) and choice.type == "allowed_tools":
        return ToolChoice(choice.type, mode="auto", tools=choice.tools)
    return "auto"
