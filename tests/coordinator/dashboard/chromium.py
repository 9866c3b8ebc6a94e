"""The machine's own Chromium or Chrome, and the dashboard as a person uses it."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.processes import TIMEOUT

_PROGRAMS = (
    *("chromium", "chromium-browser", "google-chrome", "google-chrome-stable"),
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
# A name for loopback that the browser does not trust, as it does not a LAN address.
LAN_NAME = "tutti.test"
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}

expect.set_options(timeout=TIMEOUT * 1000 / 2)


@contextmanager
def launch():
    program = next(filter(None, map(shutil.which, _PROGRAMS)), None)
    assert program, "these tests need Chromium or Google Chrome: install one"
    rules = f"--host-resolver-rules=MAP {LAN_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[rules, "--no-proxy-server"])


class Dashboard:
    """`faults` collects script errors and breaches of the content security policy."""

    def __init__(self, context, url):
        context.set_default_timeout(TIMEOUT * 1000 / 2)
        self.page, self.faults = context.new_page(), []
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", lambda m: "Policy" in m.text and self.faults.append(m.text))
        self.page.goto(url)
        self.message = self.page.get_by_role("textbox", name="Message")
        self.reply = self.page.locator("article").last
        self.answer = self.reply.locator(".answer")
        self.texts = self.page.locator(".question, .answer")
        self.titles = self.page.locator(".conversations a")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def switch(self, name):
        return self.page.get_by_role("switch", name=name)

    def choose(self, model):
        self.page.get_by_label("Model", exact=True).select_option(model)
        expect(self.message).to_have_attribute("placeholder", f"Message {model}")

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")
        expect(self.page.locator(".question").last).to_have_text(text)

    def wait_for_end(self):
        expect(self.reply).to_have_attribute("aria-busy", "false")

    def flush(self):
        """Wait for the writes to IndexedDB, which a busy machine can hold up."""
        self.page.evaluate("import('./static/chat/store.js').then((m) => m.flushConversations())")

    def reload(self):
        self.flush()
        self.page.reload()

    def edit(self, button, text):
        button.click()
        self.page.get_by_label("Edited text").fill(text)
        self.page.keyboard.press("Enter")

    @property
    def path(self):
        return "/" + self.page.evaluate("location.hash")

    def import_(self, text):
        file = {"name": "f.json", "mimeType": "application/json", "buffer": text.encode()}
        self.page.locator("#import").set_input_files(file)
        expect(self.page.locator("#import")).to_have_value("")

    def pasted(self):
        """What is on the clipboard."""
        self.message.fill("")
        self.message.press("ControlOrMeta+v")
        return self.message.input_value()

    def download(self, button):
        with self.page.expect_download() as started:
            self.button(button).click()
        return started.value.path().read_text()
