"""A 20,000-token reply costs the page work in proportion to its length, and no more."""

import pytest
from playwright.sync_api import expect

from tests.coordinator.dashboard.long_replies import SHAPES, tokens_of

STEPS = 25
# Counts the nodes that the page makes, and the text that it sends to be formatted.
METER = """() => {
  window.work = { nodes: 0, sent: 0 };
  for (const name of ["createElementNS", "createTextNode"]) {
    const make = document[name].bind(document);
    document[name] = (...given) => (work.nodes++, make(...given));
  }
  const send = fetch;
  window.fetch = (path, options) => {
    if (path.endsWith("markdown")) work.sent += JSON.parse(options.body).text.length;
    return send(path, options);
  };
}"""
COUNT_NODES = """root => {
  const walker = document.createTreeWalker(root);
  let count = 0;
  while (walker.nextNode()) count++;
  return count;
}"""
SHOWS = "word => document.querySelector('.answer')?.textContent.includes(word)"
GAP = "each => each.scrollHeight - each.clientHeight - each.scrollTop"


@pytest.mark.parametrize("shape", SHAPES)
def test_work_grows_with_the_length_alone(fakes, visit, shape):
    worker, tab = fakes.worker("node"), visit()
    tab.send("Go on")
    request = worker.accept()
    tab.page.evaluate(METER)
    tokens = tokens_of(shape)
    size = len(tokens) // STEPS
    for start in range(0, len(tokens), size):
        for first in range(start, start + size, 20):
            piece = tokens[first : first + 20]
            worker.say(request, tokens=[1] * len(piece), content="".join(piece))
        newest = next(word for word in reversed(tokens[: start + size]) if "w" in word)
        tab.page.wait_for_function(SHOWS, arg=newest.strip())
    worker.finish(request, completion_tokens=len(tokens))
    expect(tab.reply.locator(".stats")).to_contain_text("20,000 tokens")
    expect(tab.reply.locator(".unformatted")).to_have_count(0)

    work, length = tab.page.evaluate("work"), len("".join(tokens))
    assert work["nodes"] < 1.2 * tab.answer.evaluate(COUNT_NODES) + 500
    if shape == "article":  # in the others, one block is sent again as time allows
        assert work["sent"] < 3.5 * length
    assert tab.page.locator(".scroller").evaluate(GAP) < 8


def test_a_reader_who_scrolls_up_is_left_there(fakes, visit):
    worker, tab = fakes.worker("node"), visit()
    tab.send("Go on")
    worker.say(request := worker.accept(), tokens=[1], content="Line\n\n" * 100)
    expect(tab.answer.locator("p").nth(99)).to_be_in_viewport()
    tab.page.locator(".scroller").evaluate("each => each.scrollTo(0, 0)")
    expect(tab.button("Go to the end")).to_be_visible()
    worker.say(request, tokens=[1], content="More\n\n" * 10)
    expect(tab.answer.locator("p")).to_have_count(110)
    expect(tab.page.locator(".question")).to_be_in_viewport()
    tab.button("Go to the end").click()
    expect(tab.answer.locator("p").last).to_be_in_viewport()
