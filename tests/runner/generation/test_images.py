"""Images on their way into a prompt, on a text model with a fake encoder's layout."""

import io

import pytest
from PIL import Image

from runner.engines.interface import MediaSpan
from runner.errors import InvalidRequest
from runner.generation import images
from runner.generation.input_processor import InputProcessor
from runner.generation.model import LoadedModel
from tests.runner.generation.guided_cases import GUIDED_CASES
from tests.support.generation import Answer, chat
from tutti_proto import generation_pb2 as pb


class FakeVision:
    def __init__(self, length):
        self._length = length

    def tokenize(self, image):
        if image.pixels.shape[0] == 1:
            raise InvalidRequest(
                "Could not process image: it is too thin. Send it in another size."
            )
        return [0] * self._length, [MediaSpan(0, self._length, image.digest)]


@pytest.fixture
def processor(served):
    def with_vision(length):
        worker = served("llamacpp", "think", GUIDED_CASES)
        model = LoadedModel(worker.engine, worker.profile)
        model.vision = FakeVision(length) if length else None
        return InputProcessor(model)

    return with_vision


def file(colour="red", kind="PNG", height=8):
    saved = io.BytesIO()
    Image.new("RGB", (8, height), colour).save(saved, kind)
    return saved.getvalue()


def about(*files, salt="", **fields):
    request = chat("Look: what?", cache_salt=salt)
    request.chat.messages[0].images.extend(pb.Image(data=f, offset=6, **fields) for f in files)
    return request


def test_a_digest_follows_the_pixels_and_the_detail(processor):
    _, state = processor(4).generation(about(file(), file(kind="GIF"), file("blue")))
    _, low = processor(4).generation(about(file(), low_detail=True))
    red, same, *others = (span.digest for span in (*state.media, *low.media))
    assert red == same
    assert len({red, *others}) == 3


def test_a_file_is_decoded_once_for_each_salt(processor, monkeypatch):
    calls, call = [], images._POOL.call
    monkeypatch.setattr(images._POOL, "call", lambda *a, **k: calls.append(a) or call(*a, **k))
    for salt in "aab":
        processor(4).generation(about(file("green"), b"corrupt", salt=salt))
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("length", "data", "cause"),
    [(4, file()[:50], "it is damaged"), (4, file(height=1), "it is too thin"), (0, file(), "this")],
    ids=["corrupt", "refused by the model", "text model"],
)
def test_an_unusable_image_is_a_refusal_or_a_note(processor, length, data, cause):
    with pytest.raises(InvalidRequest, match=f"^Could not process image: {cause}"):
        processor(length).generation(about(data, required=True))
    with pytest.raises(InvalidRequest, match=f"^Could not process PDF: {cause}"):
        processor(length).generation(about(data, required=True, from_pdf=True))
    accepted, state = processor(length).generation(about(data, data))
    [warning] = accepted.warnings
    assert warning.startswith(f"An image was left out: {cause}")
    assert f"Look: [{warning}]" in processor(length).render(about(data)).text
    assert not state.media


def test_a_resumed_reply_is_rendered_in_this_workers_layout(processor):
    request = about(file())
    accepted, state = processor(4).generation(request)
    for token in (70, 71, 72):
        state.accept(token)
    first = Answer().fold(state.take_updates())

    resume = pb.Resume(accepted=accepted, generated=first.tokens, chat=request.chat)
    again, state = processor(9).generation(pb.Request(resume=resume))
    assert len(again.prompt) == len(accepted.prompt) + 5
    assert state.tokens == [*again.prompt, 70, 71, 72]
    assert (state.sampling.seed, [span.end - span.start for span in state.media]) == (1, [9])
    assert Answer().fold(state.take_updates()).content == first.content
