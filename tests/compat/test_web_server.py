"""NeMo's `web_server` and the keys that go with it."""

import base64
import logging
import re
import socket
import sys
from contextlib import contextmanager

import pytest

from nemo_inference.compat import script_config, web_server
from nemo_inference.compat.megatron_gpt_eval import main
from nemo_inference.server.app import create_app
from nemo_inference.server.listener import Listener
from nemo_inference.server.policy import Policy
from tests.support.servers import ServerClient, listening

PAGE = "gpt_model_file=m server=True web_server=True"


def basic(login):
    return {"Authorization": "Basic " + base64.b64encode(login.encode()).decode()}


@contextmanager
def serving(frontend, keys, api_keys=()):
    """Clients of the script's port and of the page's."""
    listener = Listener("127.0.0.1", 0)
    url = web_server.add_page(listener, script_config.read(f"{PAGE} web_port=0 {keys}".split())[1])
    with listening(listener, create_app(frontend, Policy(api_keys))):
        yield ServerClient(listener.url), ServerClient(url)


def test_the_login_guards_the_page_s_port_alone(tiny, caplog):
    caplog.set_level(logging.INFO, "nemo_inference")
    with serving(tiny.frontend, "username=7 password='clé:1'") as (api, page):
        garbled = ({"Authorization": text} for text in ("Basic ?", "Bearer a"))
        for wrong in {}, basic("7:clé"), basic("test:test2"), *garbled:
            for path in "/", "/page/main.js", "/page/preset.json", "/stats", "/absent":
                reply = page.request("GET", path, **wrong)
                assert (reply.status, reply.headers["WWW-Authenticate"].split()[0]) == (401, "Basic")
        assert page.request("GET", "/page/preset.json", **basic("7:clé:1")).json["mode"] == "completion"
        assert api.ok("GET", "/page/preset.json").json["mode"] is None
        page.ok("GET", "/health")
    assert not re.search("clé|no effect|stock password", caplog.text)


def test_the_login_opens_nothing_that_a_key_guards(tiny, caplog):
    login, key = basic("test:test2"), {"Authorization": "Bearer one"}
    with serving(tiny.frontend, "", ("one",)) as (_, page):
        statuses = [page.request("GET", path, **given).status for path in ("/", "/stats") for given in (login, key)]
    assert statuses == [200, 401, 401, 200]
    assert "stock password" in caplog.text


def test_a_busy_web_port_is_found_before_the_model_is_loaded(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr(sys, "argv", f"megatron_gpt_eval {PAGE} host=127.0.0.1 port=0 web_port={port}".split())
        with pytest.raises(SystemExit, match=f"error: cannot listen on 127.0.0.1 port {port}"):
            main()


@pytest.mark.parametrize(
    ("line", "unused"),
    [
        ("gpt_model_file=m web_server=True chat=True password=null", "web_server, password, chat"),
        (f"{PAGE} username=me chatbot_config.user=Me", "chatbot_config.user"),
        (f"{PAGE} chat=True chatbot_config.user=Me chatbot_config.attributes=[]", "chatbot_config.attributes"),
    ],
)
def test_a_key_of_a_page_that_is_not_served_is_listed(caplog, line, unused):
    caplog.set_level(logging.INFO, "nemo_inference")
    script_config.read(line.split())
    assert caplog.messages == [f"these keys have no effect here: {unused}"]
