"""The routes by which a client runs the tools in a loop of its own."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from coordinator.api.body import read_json
from coordinator.api.wire import json_response
from coordinator.browser.browser import browser_for
from coordinator.browser.loop import MAX_ROUNDS
from coordinator.browser.results import Visit
from coordinator.browser.tools import TOOLS
from coordinator.settings import Settings


class _CallBody(msgspec.Struct):
    name: str
    arguments: str = ""
    visits: list[Visit] = []


def routes(settings: Settings) -> list[Route]:
    browser = browser_for(settings)

    async def run(request: Request) -> Response:
        call = await read_json(request, _CallBody)
        return json_response(await browser.run(call.name, call.arguments, call.visits))

    return [Route("/api/browser/tools", _tools), Route("/api/browser/call", run, methods=["POST"])]


async def _tools(_: Request) -> Response:
    functions = [
        {"name": t.name, "description": t.description, "parameters": msgspec.Raw(t.parameters)}
        for t in TOOLS
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    return json_response({"tools": tools, "max_rounds": MAX_ROUNDS})
