"""Headless Chromium, and the page as a person uses it."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.servers import PATIENCE

_QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@contextmanager
def chromium():
    if not (path := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        pytest.skip("needs chromium-headless-shell or chromium on PATH")
    expect.set_options(timeout=250 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET.split())


class Tab:
    """Notes each body that the page posts, and each fault: an exception, or a breach of its content policy."""

    def __init__(self, context):
        self.page, self.posted, self.faults = context.new_page(), [], []
        self.page.set_default_timeout(250 * PATIENCE)
        self.page.on("request", lambda request: request.method == "POST" and self.posted.append(request.post_data_json))
        self.page.on("pageerror", lambda error: self.faults.append(error))
        self.page.on("console", self._note)
        self.box, self.problem = self.page.locator("#text"), self.page.locator("#problem")
        self.replies = self.page.locator(".reply:visible")

    def _note(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def wait(self):
        """Until it is ready to send."""
        expect(self.button("Send")).to_be_enabled()

    def set(self, **settings):
        for name, value in settings.items():
            self.page.fill(f"#settings [name={name}]", str(value))

    def choose(self, mode):
        self.page.get_by_role("radio", name=mode).check()

    def start(self, text):
        self.box.fill(text)
        self.button("Send").click()

    def say(self, text):
        self.start(text)
        self.wait()

    def answer(self):
        return self.replies.last.locator("> .words").text_content()

    def copy_curl(self):
        """By way of the clipboard."""
        self.button("curl").click()
        self.page.locator("#copy-curl").click()
        self.button("Close").click()
        self.page.context.grant_permissions(["clipboard-read"])
        return self.page.evaluate("navigator.clipboard.readText()")

    def enter_key(self, key):
        self.page.get_by_role("textbox", name="API key").fill(key)
        self.page.keyboard.press("Enter")


def run_curl(line, folder, **variables):
    """The text of the chat completion that a shell gets for this line."""
    if not shutil.which("curl"):
        pytest.skip("needs curl on PATH")
    settings = "".join(f"export {name}={json.dumps(value)}\n" for name, value in {"no_proxy": "*", **variables}.items())
    done = subprocess.run(["sh"], input=(settings + line).encode(), capture_output=True, check=True, cwd=folder)
    [choice] = json.loads(done.stdout)["choices"]
    assert choice["logprobs"] is None
    return choice["message"]["content"]
