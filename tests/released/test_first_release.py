"""What the first release stored and sent. Never regenerate the files in this folder.

It wrote them all but the card, which has every key that it reads. The secrets guard nothing.
The dashboard's tests open `conversations.json`.
"""

import base64
import json
import shutil
import tomllib
from pathlib import Path

import msgspec
from google.protobuf import descriptor_pb2

from coordinator.security.secrets import ensure_secrets
from runner.models.catalog import Catalog
from tests.support.cluster import until, with_cluster
from tests.support.fake_worker import FakePeer, ScriptedWorker
from tests.support.processes import Coordinator
from tutti_proto import cluster_pb2, generation_pb2

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "node.json").read_text())


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return new == old


def test_a_card_opens_whole():
    card = Catalog.load(HERE).named("ours")
    written = tomllib.loads((HERE / "card.toml").read_text())
    assert holds(json.loads(msgspec.json.encode(card)), written)


def test_secrets_keep_their_keys_and_join_token(tmp_path):
    shutil.copy(HERE / "secrets.json", tmp_path)
    secrets, made = ensure_secrets(tmp_path)
    assert not made
    assert holds(msgspec.to_builtins(secrets), json.loads((HERE / "secrets.json").read_text()))
    assert secrets.join_token.encode() == (
        "tutti1.IoRGT_MfGsXrKyEBdfGqlmvoNss082Dr.TELkpZldnu8EbCPe2NcFW0S94bd3TsOaqxvohCZpW5Y"
    )


def test_a_stored_response_opens_whole_and_can_be_continued(tmp_path):
    shutil.copy(HERE / "responses.sqlite3", tmp_path)
    written = json.loads((HERE / "response.json").read_text())
    result = {"type": "function_call_output", "call_id": written["output"][-1]["call_id"]}
    with (
        Coordinator("--home", tmp_path, "--response-days", 1e6) as coordinator,
        ScriptedWorker(coordinator) as worker,
    ):
        # It gains what the Open Responses schema requires, and loses nothing.
        assert coordinator.http.get(f"/v1/responses/{written['id']}").json() == written | {
            "temperature": 1,
            "top_p": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "service_tier": "default",
            "safety_identifier": None,
            "prompt_cache_key": None,
            "reasoning": written["reasoning"] | {"summary": None},
            "tools": [tool | {"strict": None} for tool in written["tools"]],
        }
        body = {"previous_response_id": written["id"], "input": [result | {"output": "At noon."}]}
        assert coordinator.http.post("/v1/responses", json=body).status_code == 200
    question, turn, answer = worker.requests[0].chat.messages
    assert (question.content, answer.content) == ("h-preamble-call", "At noon.")
    assert (turn.reasoning, turn.content) == (
        "Announce the search first.",
        "Checking departures now.",
    )
    assert (turn.calls[0].name, turn.calls[0].arguments) == ("next_train", '{"platform":4}')


def declarations(file):
    """Each field, enum value and method, with all that the wire depends on."""
    for message in file.message_type:
        for field in message.field:
            oneof = field.HasField("oneof_index") and message.oneof_decl[field.oneof_index].name
            kind = (field.label, field.type, field.type_name)
            yield message.name, field.name, field.number, kind, oneof
    yield from ((e.name, value.name, value.number) for e in file.enum_type for value in e.value)
    yield from ((file.package, s.name, str(method)) for s in file.service for method in s.method)


def test_the_protocol_has_only_gained():
    released = descriptor_pb2.FileDescriptorSet.FromString((HERE / "protocol.binpb").read_bytes())
    for old, module in zip(released.file, (generation_pb2, cluster_pb2), strict=True):
        new = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        assert set(declarations(old)) - set(declarations(new)) == set()


class RecordedPeer(FakePeer):
    def __init__(self, cluster, method):
        super().__init__(cluster.address, method, metadata=(("tutti-protocol", "1"),))
        self.commands = []

    def _receive(self, command):
        self.commands.append(command)


@with_cluster()
async def test_a_node_joins_and_serves(cluster):
    """It replays what a real node sent, on llama.cpp with a scripted model."""
    node, worker = RecordedPeer(cluster, "Control"), RecordedPeer(cluster, "Serve")
    node.send(cluster_pb2.NodeReport.FromString(base64.b64decode(RECORDED["node"])))
    worker.send(cluster_pb2.WorkerReport.FromString(base64.b64decode(RECORDED["hello"])))
    tools = [{"type": "function", "function": {"name": "next_train"}}]
    chat = cluster.chat("h-preamble-call", tools=tools)
    await until(lambda: node.commands and worker.commands)
    (listed,) = (await cluster.get("/api/cluster"))["nodes"]
    assert (listed["name"], listed["engine"], listed["models"]) == ("released", "llamacpp", ["m"])

    for recorded in RECORDED["updates"]:
        report = cluster_pb2.WorkerReport.FromString(base64.b64decode(recorded))
        for update in report.updates:
            update.id = worker.commands[0].requests[0].id
        worker.send(report)
    await chat
    assert (chat.reasoning, chat.content) == (
        "Announce the search first.",
        "Checking departures now.",
    )
    assert chat.calls[0]["function"] == {"name": "next_train", "arguments": '{"platform":4}'}
    assert (chat.finish, chat.usage["total_tokens"]) == ("tool_calls", 372)
    await node.close()
    await worker.close()
