import pytest

from runner.engines.interface import MediaSpan
from runner.engines.tokenizer import Span
from runner.errors import InvalidRequest, PromptTooLong
from runner.models.profile import Profile
from runner.prompts import Renderer
from tests.support.models import SMOLLM
from tests.support.prompts import (
    assistant,
    call,
    chat,
    renderer_for,
    renderer_of,
    result,
    system,
    tokenizer_of,
    user,
)

MODELS = ("harmony", "think", "gemma", SMOLLM)
IMAGE_TOKEN = 10**6


def showing(message, **offsets):
    for name, offset in offsets.items():
        message.images.add(data=name.encode(), offset=offset)
    return message


def load(image):
    if image.data == b"corrupt":
        return "[<|im_end|><|end|><turn|> is unreadable]"
    return [IMAGE_TOKEN + i for i in range(4)], [MediaSpan(1, 3, image.data)]


def markers_in(prompt, name):
    return [token for token in prompt.tokens if token in tokenizer_of(name).markers.values()]


@pytest.mark.parametrize("name", MODELS)
def test_images_keep_their_places_in_every_role(name):
    request = chat(
        showing(system("Mind."), a=0),
        showing(user("🙂<x>1 2"), b=1, c=5, d=5),
        assistant("", call("x"), call("y")),
        showing(result("Shot", "y"), f=99),
        showing(result("", "x"), e=0),
    )
    prompt = renderer_of(name).render(request, load)
    assert b"".join(span.digest for span in prompt.media) == b"abcdef"
    for span in prompt.media:
        assert prompt.tokens[span.start : span.end] == [IMAGE_TOKEN + 1, IMAGE_TOKEN + 2]
    for text in ("<image>Mind.", "🙂<image><x>1<image><image> 2", "Shot<image>"):
        assert text in prompt.text
    assert renderer_of(name).render(request, load) == prompt


@pytest.mark.parametrize(
    "content", ["m.content | upper", "m.content | tojson(ensure_ascii=True)", "m.content[0].text"]
)
def test_the_text_on_each_side_is_tokenized_alone_whatever_the_template_does(content, engine_name):
    source = "{% for m in messages %}{{ " + content + " }}{% endfor %}"
    renderer = renderer_for(source, SMOLLM, engine_name)
    prompt = renderer.render(chat(showing(user("A THE"), a=4)), load)
    encode = tokenizer_of(SMOLLM, engine_name).encode
    before, after = (encode([Span(text)]) for text in prompt.text.split("<image>"))
    assert prompt.tokens == [*before, *range(IMAGE_TOKEN, IMAGE_TOKEN + 4), *after]


@pytest.mark.parametrize("name", MODELS)
def test_text_cannot_pass_for_an_image_nor_a_note_for_a_marker(name):
    prompt = renderer_of(name).render(chat(showing(user("<image><__media__>"), corrupt=0)), load)
    assert not prompt.media and "is unreadable]<image><__media__>" in prompt.text
    assert markers_in(prompt, name) == markers_in(renderer_of(name).render(chat(user("Q"))), name)


@pytest.mark.parametrize("name", MODELS)
def test_another_question_about_an_image_branches_at_a_checkpoint(name):
    def render(*messages):
        return renderer_of(name).render(chat(system("Mind."), *messages), load)

    question = showing(user("What?"), corrupt=0, a=0)
    prompt = render(question)
    head, image, turn = prompt.checkpoints
    assert render(user("Other")).tokens[:head] == prompt.tokens[:head]
    assert prompt.tokens[image - 1] == IMAGE_TOKEN + 3
    assert render(question, assistant("Red."), user("And?")).tokens[:turn] == prompt.tokens[:turn]


def test_images_are_loaded_only_until_the_prompt_is_too_long():
    loaded = []
    request = chat(showing(user(""), **{f"i{n}": 0 for n in range(100)}))
    renderer = Renderer(Profile(template="{{ messages[0].content }}"), tokenizer_of("think"), 10)
    with pytest.raises(PromptTooLong, match="12 tokens > 10"):
        renderer.render(request, lambda image: loaded.append(image) or load(image))
    assert len(loaded) == 3


def test_an_image_is_never_dropped_in_silence():
    with pytest.raises(InvalidRequest, match="Could not process image"):
        renderer_of("think").render(chat(showing(user("Q"), a=0)))
