"""Frame times in headless Chromium while a 20,000-token reply streams into the dashboard."""

import time

import numpy as np

from tests.coordinator.dashboard.chromium import Dashboard, launch
from tests.coordinator.dashboard.long_replies import LENGTH, SHAPES, tokens_of
from tests.support.fake_worker import BackgroundWorkers
from tests.support.processes import Coordinator

_SECONDS, _TOKENS_AN_UPDATE = 14, 20
_RECORD = """() => {
  window.moments = [];
  const note = (moment) => (moments.push(moment), requestAnimationFrame(note));
  requestAnimationFrame(note);
}"""


def main() -> None:
    with Coordinator() as server, BackgroundWorkers(server) as fakes, launch() as chromium:
        worker = fakes.worker("node")
        for shape in SHAPES:
            tab = Dashboard(context := chromium.new_context(), server.url)
            tab.send("Go on")
            request, tokens = worker.accept(), tokens_of(shape)
            tab.page.evaluate(_RECORD)
            began = time.monotonic()
            for start in range(0, LENGTH, _TOKENS_AN_UPDATE):
                time.sleep(max(0, began + _SECONDS * start / LENGTH - time.monotonic()))
                piece = tokens[start : start + _TOKENS_AN_UPDATE]
                worker.say(request, tokens=[1] * len(piece), content="".join(piece))
            worker.finish(request, completion_tokens=LENGTH)
            tab.wait_for_end()
            frames = np.diff(tab.page.evaluate("moments"))
            usual, longest = np.percentile(frames, [99, 100])
            print(f"{shape}: 99% of frames within {usual:.0f} ms, the longest {longest:.0f} ms")
            context.close()


if __name__ == "__main__":
    main()
