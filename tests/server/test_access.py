import os
import re

import pytest

from nemo_inference.errors import StartupError
from nemo_inference.server.app import create_app
from nemo_inference.server.policy import Policy
from tests.support.servers import in_process

PAGE = "https://app.example:8443"
KEY = {"Authorization": "Bearer two"}


@pytest.fixture(scope="module")
def guarded(tiny_model):
    with in_process(tiny_model, policy=Policy(api_key=("one", "two"), allow_origin=(PAGE + "/",))) as server:
        yield server


def test_a_key_guards_every_route_but_the_probes(guarded):
    paths = guarded.request("GET", "/openapi.json", **KEY).json["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods] + [("GET", "/absent")]
    statuses = {route: guarded.request(*route).status for route in routes}
    assert statuses == dict.fromkeys(routes, 401) | {("GET", "/health"): 200, ("GET", "/livez"): 200}
    keyless = [path for path, methods in paths.items() if "security" not in next(iter(methods.values()))]
    assert keyless == ["/health", "/livez"]


def test_public_metrics_opens_that_route_and_no_other(tiny):
    client = create_app(tiny.frontend, Policy(("one",), public_metrics=True)).test_client()
    assert [client.get(path).status_code for path in ("/metrics", "/stats", "/version")] == [200, 401, 401]


def test_anthropic_s_header_takes_a_key_too(guarded):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    assert guarded.request("POST", "/v1/messages", body, x_api_key="two").status == 200
    reply = guarded.request("POST", "/v1/messages", body, x_api_key="tw")
    assert (reply.status, reply.json["error"]["type"]) == (401, "authentication_error")


def test_a_stored_response_belongs_to_its_key(guarded):
    response = guarded.request("POST", "/v1/responses", {"input": "a", "max_output_tokens": 1}, **KEY).json
    uses = [
        ("POST", "/v1/responses", {"input": "b", "max_output_tokens": 1, "previous_response_id": response["id"]}),
        ("POST", "/v1/responses", {"input": [{"id": response["output"][0]["id"]}], "max_output_tokens": 1}),
        ("GET", f"/v1/responses/{response['id']}"),
        ("DELETE", f"/v1/responses/{response['id']}"),
    ]
    assert [guarded.request(*use, Authorization="Bearer one").status for use in uses] == [404] * 4
    assert [guarded.request(*use, **KEY).status for use in uses] == [200] * 4


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Bearer one", 200),
        ("bearer  two ", 200),
        *((bad, 401) for bad in ("Bearer on", "Bearer", "one", "Basic one", "Bearer \xe9")),
    ],
)
def test_only_a_whole_key_opens(guarded, header, status):
    reply = guarded.request("GET", "/v1/models", Authorization=header)
    assert (reply.status, reply.headers["WWW-Authenticate"]) == (status, "Bearer" if status == 401 else None)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((host, 200) for host in ("LocalHost:1", "a.localhost", "[::1]:80", "127.0.0.2", "0.0.0.0:5", "app.example")),
        *((host, 403) for host in ("other.example", "localhost.example", "127.0.0.1.example", "192.0.2.1", "[")),
    ],
)
def test_on_loopback_a_foreign_host_is_refused(guarded, host, status):
    assert guarded.request("GET", "/v1/models", Host=host, **KEY).status == status


def test_beyond_loopback_any_host_will_do_and_a_foreign_page_still_will_not(tiny_model):
    with in_process(tiny_model, host="0.0.0.0") as server:
        origins = "http://node7:5555", "http://node7", "null"
        assert [server.request("GET", "/health", Host="node7:5555", Origin=it).status for it in origins] == [
            200,
            403,
            403,
        ]


def test_only_a_granted_origin_may_call_from_a_page(tiny, guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = guarded.request("OPTIONS", "/v1/completions", Origin=PAGE, **asking)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    for server, origin, headers, status in [
        (guarded, PAGE, KEY, 200),
        (guarded, PAGE, {}, 401),
        (guarded, "https://app.example", KEY, 403),
        (tiny, PAGE, {}, 403),
    ]:
        reply = server.request("POST", "/v1/completions", {"prompt": "a"}, Origin=origin, **headers)
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, None if status == 403 else PAGE)


def test_a_chat_template_cannot_reach_python(tiny_model):
    with in_process(tiny_model, chat_template="{{ messages.__class__.__mro__[1].__subclasses__() }}") as server:
        reply = server.request("POST", "/tokenize", {"messages": [{"role": "user", "content": "a"}]})
    assert (reply.status, "unsafe" in reply.json["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("API_KEY", " ", "NEMO_INFERENCE_API_KEY is empty"),
        ("API_KEY", "", "NEMO_INFERENCE_API_KEY is empty"),
        ("API_KEY", "clé", "--api-key must be printable ASCII"),
        ("ALLOW_ORIGIN", "example.com", "must be * or an origin"),
        ("ALLOW_ORIGIN", "https://example.com/page", "must be * or an origin"),
        ("MAX_PER_CLIENT", "0", "at least 1"),
        ("MAX_PER_CLIENT", "many", "NEMO_INFERENCE_MAX_PER_CLIENT: Input should be a valid integer"),
        ("REQUEST_TIMEOUT", "nan", "--request-timeout must be above 0"),
        ("SHUTDOWN_GRACE", "-1", "--shutdown-grace must be from 0"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, message):
    monkeypatch.setitem(os.environ, f"NEMO_INFERENCE_{name}", value)
    with pytest.raises(StartupError, match=re.escape(message)):
        Policy.from_environment()


def test_a_large_upload_without_a_key_is_refused_on_its_headers(tiny_model, tmp_path):
    with in_process(tiny_model, policy=Policy(("secret",)), state_dir=tmp_path) as server:
        assert server.request("POST", "/v1/files", Content_Length=str(500 << 20)).status == 401
