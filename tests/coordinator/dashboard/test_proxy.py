"""The dashboard behind a real nginx, and a page of another origin, in a real browser."""

import shutil
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect

from tests.coordinator.dashboard.chromium import LAN_NAME
from tests.support.models import chat_body
from tests.support.processes import Process, free_port

CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{ listen 127.0.0.1:{port}; location / {{ {location} }} }}
}}
"""


@contextmanager
def nginx(folder, location):
    program, port = shutil.which("nginx") or shutil.which("/usr/sbin/nginx"), free_port()
    assert program, "nginx is not installed: `make test` installs it"
    (folder / "nginx.conf").write_text(CONFIGURATION.format(port=port, location=location))
    with Process(program, "-p", folder, "-c", "nginx.conf") as process:
        process.wait_for(lambda: httpx.get(f"http://127.0.0.1:{port}/health"), "nginx")
        yield port


@pytest.mark.parametrize("name", [LAN_NAME, "127.0.0.1"])
@pytest.mark.parametrize("host", ["$proxy_host", "$host"], ids=["rewritten", "without port"])
def test_the_dashboard_chats_and_manages(coordinator, fakes, visit, tmp_path, name, host):
    worker = fakes.worker("node")
    with nginx(tmp_path, f"proxy_pass {coordinator.url}; proxy_set_header Host {host};") as port:
        tab = visit(origin=f"http://{name}:{port}")
        tab.send("Hello")
        worker.answer(content="Through the proxy.")
        expect(tab.answer).to_have_text("Through the proxy.")
        drain = "fetch('/api/nodes/absent/drain', {method: 'POST'}).then(reply => reply.json())"
        assert tab.page.evaluate(drain)["error"]["code"] == "node_not_found"


def test_a_page_on_loopback_chats_and_cannot_manage(coordinator, fakes, chromium, tmp_path):
    worker = fakes.worker("node")
    post = """([url, body]) => {
        const headers = {"Content-Type": "application/json"};
        window.reply = fetch(url, {method: "POST", headers, body: JSON.stringify(body)})
            .then(reply => reply.text(), () => "blocked");
    }"""
    with nginx(tmp_path, "return 200 page;") as port, chromium.new_page() as page:
        page.goto(f"http://127.0.0.1:{port}")
        page.evaluate(post, [f"{coordinator.url}/api/chat", chat_body()])
        worker.answer(content="Hi")
        assert '"content":"Hi"' in page.evaluate("window.reply")
        page.evaluate(post, [f"{coordinator.url}/api/nodes/node/drain", {}])
        assert page.evaluate("window.reply") == "blocked"
