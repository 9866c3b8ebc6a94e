"""What the tests of the cluster's pages share."""

import threading

import httpx
from playwright.sync_api import expect

from tests.support.models import chat_body
from tests.support.processes import TIMEOUT

KEY, ADMIN_KEY = "user-key", "admin-key"
GB = 10**9
MARKUP = '<img src=x onerror="alert(1)">'


def sign_in(tab, key):
    tab.page.get_by_label("Key").fill(key)
    tab.page.get_by_label("Key").press("Enter")
    return tab


def expect_focus_in(place):
    expect(place.and_(place.page.locator(":focus-within"))).to_have_count(1)


def cancel_buttons(tab):
    return tab.page.locator(".requests").get_by_role("button", name="Cancel")


class Chat(threading.Thread):
    """A request that waits in the background."""

    def __init__(self, coordinator, key=ADMIN_KEY, **body):
        headers = {"Authorization": f"Bearer {key}"}
        url, body = f"{coordinator.url}/v1/chat/completions", chat_body(**body)
        super().__init__(daemon=True)
        self._post = lambda: httpx.post(url, json=body, headers=headers, timeout=TIMEOUT)
        self.start()

    def run(self):
        self._response = self._post()

    def status(self):
        self.join()
        return self._response.status_code
