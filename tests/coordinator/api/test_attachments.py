"""Images and files in each API, as a worker gets them."""

import base64
import io
from urllib.parse import quote

import pytest
from PIL import Image

from coordinator.api.limits import MAX_ATTACHMENTS_READ
from tests.support.attachments import (
    SCAN,
    asking,
    circle,
    data_url,
    encoded,
    locked_pdf,
    part,
    pdf,
    tool_turn,
    typed,
)
from tests.support.clients import DIALECTS, ResponsesClient, ollama_client, openai_client
from tests.support.fake_site import Site
from tests.support.fake_worker import ScriptedWorker
from tests.support.processes import Coordinator
from tutti_proto import generation_pb2 as pb

CHAT, MESSAGES, OLLAMA, RESPONSES = DIALECTS
RED, BLUE, PDF = circle("red"), circle("blue", "JPEG"), "application/pdf"
LATER = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
with_files = pytest.mark.parametrize("dialect", [CHAT, MESSAGES, RESPONSES], ids=lambda d: d.name)


class Model:
    def __init__(self, server, worker):
        self.server, self.worker, self.name = server, worker, worker.model

    def body(self, dialect, messages):
        return dialect.translate({"model": self.name, "messages": list(messages)})

    def gets(self, dialect, *messages):
        """The messages that reach the worker. `warnings` are then the reply's."""
        body = self.body(dialect, messages) | {"stream": False}
        response = self.server.http.post(dialect.path, json=body)
        assert response.status_code == 200, response.text
        self.warnings = response.json()["tutti"]["warnings"]
        return self.worker.requests[-1].chat.messages

    def refuses(self, dialect, *messages):
        body = self.body(dialect, messages) | {"stream": True}
        before = len(self.worker.requests)
        response = self.server.http.post(dialect.path, json=body)
        assert (response.status_code, len(self.worker.requests)) == (400, before), response.text
        return dialect.message_of(response.json())


@pytest.fixture
def seeing(coordinator):
    with ScriptedWorker(coordinator, "eye", vision=True) as worker:
        yield Model(coordinator, worker)


@pytest.fixture
def blind(coordinator, worker):
    return Model(coordinator, worker)


def test_images_in_a_message_and_in_a_result(seeing, dialect):
    parts = part(dialect, RED), part(dialect, BLUE, "image/jpeg")
    [asked] = seeing.gets(dialect, asking(dialect, "Which?", *parts))
    assert asked.content == "Which?"
    assert list(asked.images) == [pb.Image(data=data, required=True) for data in (RED, BLUE)]
    result = seeing.gets(dialect, *tool_turn(dialect, "Shots", *parts))[-1]
    assert (result.role, result.content) == (pb.ROLE_TOOL, "Shots")
    assert list(result.images) == [pb.Image(data=data) for data in (RED, BLUE)]


@pytest.mark.parametrize("dialect", [CHAT, RESPONSES], ids=lambda d: d.name)
def test_an_image_keeps_its_place_and_detail(seeing, dialect):
    message = asking(dialect, "Is 🙂 ", part(dialect, RED, detail="low"))
    message["content"] += asking(dialect, "?", part(dialect, BLUE, detail="high"))["content"]
    [asked] = seeing.gets(dialect, message)
    assert asked.content == "Is 🙂 ?"
    assert [(image.offset, image.low_detail) for image in asked.images] == [(0, True), (5, False)]


def test_ollama_generates_from_an_image(seeing):
    ollama_client(seeing.server.url).generate(seeing.name, "What?", images=[RED])
    assert [image.data for image in seeing.worker.requests[-1].chat.messages[0].images] == [RED]


def test_base64_as_clients_write_it(seeing):
    data = BLUE + b"\0" * ((1 - len(BLUE)) % 3)  # so that it has padding
    plain = encoded(data)
    forms = [
        plain,
        plain.rstrip("="),
        base64.urlsafe_b64encode(data).decode(),
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
        f" DATA:image/JPG;charset=utf-8;BASE64,{plain}\n",
        f"data:;base64,{plain}",
        f"data:application/octet-stream;base64, {plain}",
        f"data:image/png;base64,{quote(plain, safe='')}",
        f"data:image/png;base64,{data_url(data)}",
        f"data:image/jpeg,{quote(data)}",
    ]
    parts = [part(CHAT, form) for form in forms] + [{"type": "image_url", "image_url": plain}]
    [asked] = seeing.gets(CHAT, asking(CHAT, "", *parts))
    assert [image.data == data for image in asked.images] == [True] * len(parts)


def test_the_model_lists_say_which_can_see(coordinator, seeing, blind):
    listed = {m.id: m.capabilities["vision"] for m in openai_client(coordinator.url).models.list()}
    assert (listed[seeing.name], listed[blind.name]) == (True, False)
    show = ollama_client(coordinator.url).show
    assert ["vision" in show(m.name).capabilities for m in (seeing, blind)] == [True, False]


def test_a_text_model_refuses_only_the_latest_users_image(blind, seeing, dialect):
    question = asking(dialect, "What?", part(dialect, RED))
    message = blind.refuses(dialect, question)
    assert message.startswith("Could not process image")
    assert seeing.name in message
    assert blind.name not in message

    note = "[This image was left out: this model reads only text.]\nWhat?"
    assert blind.gets(dialect, question, *LATER)[0] == pb.Message(content=note)
    result = blind.gets(dialect, *tool_turn(dialect, "What?", part(dialect, RED)))[-1]
    assert (result.content, list(result.images)) == (note, [])
    assert ["Could not process image" in each for each in blind.warnings] == [True]
    assert blind.gets(dialect, question, LATER[1])[0].content.startswith(note)


def test_a_stream_also_warns_of_a_note(blind, dialect):
    messages = [asking(dialect, "What?", part(dialect, RED)), *LATER]
    body = blind.body(dialect, messages) | {"stream": True}
    assert "reads only text" in blind.server.http.post(dialect.path, json=body).text


def test_only_users_and_tools_can_show_an_image(seeing):
    shown = asking(CHAT, "Logo", part(CHAT, RED))
    system, brief = shown | {"role": "system"}, {"role": "system", "content": "Be brief."}
    got = seeing.gets(CHAT, brief, system, LATER[1], shown | {"role": "assistant"}, LATER[1])
    assert not any(message.images for message in got)
    assert got[0].content.startswith("Be brief.\n\n\n[This image was left out: a system message")
    assert got[2].content == "[This attachment was left out: it was in a reply.]\nLogo"


@with_files
def test_documents_become_text_for_every_model(blind, dialect):
    paper = part(dialect, pdf(typed("High water"), typed("Low water")), PDF)
    table = part(dialect, "port;é\r\n".encode("utf-16"), "text/csv")
    text = "[Page 1]\nHigh water\n[Page 2]\nLow water\nport;é\n\nWhen?"
    assert blind.gets(dialect, asking(dialect, "When?", paper, table))[0].content == text
    assert blind.gets(dialect, *tool_turn(dialect, "When?", paper, table))[-1].content == text
    assert blind.warnings == []


def test_a_files_content_says_what_it_is(seeing):
    parts = [
        part(CHAT, encoded(RED), PDF, filename="a.png"),
        part(CHAT, pdf(typed("Paper")), "image/png"),
        part(CHAT, encoded(b"Plain"), PDF, filename="b.txt"),
        part(CHAT, b"Caf\xe9", "text/plain;charset=windows-1252"),
        part(CHAT, data_url(b"<svg/>", "image/svg+xml"), PDF),
    ]
    [asked] = seeing.gets(CHAT, asking(CHAT, "", *parts))
    assert asked.content == "a.pngPaper\nb.txt\nPlain\nCafé\n<svg/>"
    assert list(asked.images) == [pb.Image(data=RED, offset=5, required=True)]


@with_files
def test_a_scanned_page_is_an_image_for_a_model_that_sees(seeing, blind, dialect):
    mixed = asking(dialect, "What?", part(dialect, pdf(typed("Cover"), SCAN), PDF))
    [asked] = seeing.gets(dialect, mixed)
    [image] = asked.images
    assert (asked.content[: image.offset], image.from_pdf) == ("[Page 1]\nCover\n[Page 2]", True)
    assert Image.open(io.BytesIO(image.data)).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)

    assert "[Page 2]\n[This scanned page was left out" in blind.gets(dialect, mixed)[0].content
    assert [seeing.name in each for each in blind.warnings] == [True]
    message = blind.refuses(dialect, asking(dialect, "What?", part(dialect, pdf(SCAN), PDF)))
    assert message.startswith("Could not process PDF")
    assert seeing.name in message


@with_files
@pytest.mark.parametrize(
    ("data", "media_type", "kind", "cause"),
    [
        (locked_pdf(), PDF, "PDF", "it is encrypted"),
        (b"<html>Sign in</html>", PDF, "PDF", "it is damaged"),
        (pdf(""), PDF, "PDF", "it is blank"),
        (b"PK\3\4\x14\0", "application/msword", "file", "it is not a PDF, an image or UTF-8 text"),
        ("data:image/png;base64,", "image/png", "image", "it is empty"),
        ("/home/me/cat.png", "image/png", "image", "it is not valid base64"),
        ("file:///cat.png", "image/png", "image", "it is not base64, a data URL or an http(s) URL"),
    ],
    ids=["encrypted", "damaged", "blank", "binary", "empty", "path", "scheme"],
)
def test_a_bad_file_is_a_refusal_or_a_note(seeing, dialect, data, media_type, kind, cause):
    bad = part(dialect, data, media_type)
    message = seeing.refuses(dialect, asking(dialect, "What?", bad))
    assert message.startswith(f"Could not process {kind} in ")
    assert cause in message
    note = f"[This {kind} was left out: {cause}"
    assert seeing.gets(dialect, asking(dialect, "What?", bad), *LATER)[0].content.startswith(note)
    assert seeing.gets(dialect, *tool_turn(dialect, "", bad))[-1].content.startswith(note)


def test_the_oldest_of_too_many_images_become_notes(seeing):
    parts = [part(CHAT, circle(side=8))] * MAX_ATTACHMENTS_READ
    oldest = part(CHAT, RED)
    got = seeing.gets(CHAT, asking(CHAT, "", oldest), LATER[0], asking(CHAT, "", *parts))
    assert [len(message.images) for message in got] == [0, 0, MAX_ATTACHMENTS_READ]
    assert "only the latest 100" in got[0].content
    assert "only the latest 100" in seeing.refuses(CHAT, asking(CHAT, "", oldest, *parts))


def test_a_stored_response_keeps_its_images_and_files(coordinator, seeing):
    api = ResponsesClient(coordinator, seeing.worker)
    parts = part(RESPONSES, RED, detail="low"), part(RESPONSES, pdf(typed("Paper")), PDF)
    shown = [*tool_turn(RESPONSES, "", part(RESPONSES, BLUE)), asking(RESPONSES, "What?", *parts)]
    first = api.create(shown)
    api.create("More?", previous_response_id=first["id"])
    _, _, result, asked, *_ = api.request.chat.messages
    assert list(result.images) == [pb.Image(data=BLUE)]
    assert list(asked.images) == [pb.Image(data=RED, low_detail=True)]
    assert asked.content == "Paper\nWhat?"
    listed = api.responses.input_items.list(first["id"]).data[0].to_dict()
    assert listed["content"] == shown[-1]["content"]


@pytest.mark.parametrize(
    ("dialect", "path"),
    [
        (CHAT, "/tokenize"),
        (MESSAGES, "/v1/messages/count_tokens"),
        (RESPONSES, "/v1/responses/input_tokens"),
    ],
)
def test_token_counts_include_attachments(seeing, dialect, path):
    seeing.worker.script = [pb.Update(rendered=pb.Rendered(tokens=range(70)))]
    parts = part(dialect, RED), part(dialect, pdf(typed("Paper")), PDF)
    body = seeing.body(dialect, [asking(dialect, "What?", *parts)])
    assert 70 in seeing.server.http.post(path, json=body).json().values()
    [asked] = seeing.worker.requests[-1].chat.messages
    assert (asked.content, [image.data for image in asked.images]) == ("Paper\nWhat?", [RED])


def test_no_url_is_fetched_unless_allowed(seeing, dialect):
    with Site() as site:
        question = asking(dialect, "What?", part(dialect, site.serve("/a", RED, "image/png")))
        assert "--fetch-urls" in seeing.refuses(dialect, question)
        assert "does not fetch URLs" in seeing.gets(dialect, question, *LATER)[0].content
        assert site.requests == []


def test_allowed_urls_pass_the_browsers_guard():
    with (
        Site() as site,
        Site() as private,
        Coordinator("--fetch-urls", "--browse-host", site.host) as server,
        ScriptedWorker(server, vision=True) as worker,
    ):
        model = Model(server, worker)
        image = site.serve("/a", RED, "application/octet-stream")
        text = site.serve("/b", b"Caf\xe9", "text/plain; charset=latin1")
        for dialect in (CHAT, MESSAGES, RESPONSES):
            parts = part(dialect, image), part(dialect, text, "text/plain")
            [asked] = model.gets(dialect, asking(dialect, "What?", *parts))
            assert (asked.content, [each.data for each in asked.images]) == ("Café\nWhat?", [RED])

        hidden = private.serve("/a", RED, "image/png")
        causes = {
            hidden: "not on the public internet",
            site.redirect("/moved", hidden): "not on the public internet",
            f"{site.url}/missing": "answered HTTP 404",
            site.serve("/large", lambda: [bytes(2**20)] * 33, "image/png"): "is over 33,554,432",
        }
        for url, cause in causes.items():
            assert cause in model.refuses(CHAT, asking(CHAT, "What?", part(CHAT, url)))
        assert private.requests == []
