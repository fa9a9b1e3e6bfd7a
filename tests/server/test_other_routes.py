import jsonschema
import pytest


def test_health(tiny):
    assert tiny.ok("GET", "/health").json == {"status": "ok"}


def test_a_404_says_what_was_asked_for_and_what_there_is(tiny):
    message = tiny.request("POST", "/v1/embeddings", {"input": "a"}).json["error"]["message"]
    asked, routes = message.split("; its routes are ")
    assert asked == "this server has no route /v1/embeddings and serves no embeddings"
    assert routes.split(", ") == list(tiny.ok("GET", "/openapi.json").json["paths"])


def test_tokenize_and_detokenize(distilgpt2):
    text = "Hello world<|endoftext|>"
    reply = distilgpt2.ok("POST", "/tokenize", {"prompt": text, "return_token_strs": True}).json
    spellings = ["Hello", "Ġworld", "<|endoftext|>"]
    assert reply == {"count": 3, "max_model_len": 1024, "tokens": [15496, 995, 50256], "token_strs": spellings}
    assert distilgpt2.ok("POST", "/detokenize", {"tokens": reply["tokens"]}).json == {"prompt": text}
    assert distilgpt2.ok("POST", "/tokenize", {"prompt": " a" * 5000}).json["count"] == 5000


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": [{"role": "user", "content": "a"}]}, "messages"),
        ("/tokenize", {"prompt": "a" * 2_000_000}, "prompt"),
        ("/detokenize", {"tokens": [311]}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_bad_token_requests_name_the_field(tiny, path, body, field):
    reply = tiny.request("POST", path, body)
    assert (reply.status, reply.json["error"]["param"]) == (400, field)


def test_openapi_describes_every_route_by_the_schemas_that_check_it(tiny):
    document = tiny.ok("GET", "/openapi.json").json
    assert {path: list(methods) for path, methods in document["paths"].items()} == {
        **{path: ["post", "put"] for path in ("/generate", "/api")},
        **{path: ["post"] for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize")},
        **{path: ["post"] for path in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens")},
        "/v1/responses/{id}": ["get", "delete"],
        **{path: ["get"] for path in ("/v1/models", "/v1/models/{model}", "/openapi.json")},
        **{path: ["get"] for path in ("/health", "/livez", "/version", "/metrics", "/stats")},
    }
    operation = document["paths"]["/v1/completions"]["post"]

    def fits(part, value):
        return jsonschema.Draft202012Validator(document | part["content"]["application/json"]["schema"]).is_valid(value)

    for body in {"prompt": [[1]], "stop": "a"}, {"prompt": "a", "top_p": 2}, {"prompt": "a", "suffix": "b"}, {}:
        reply = tiny.request("POST", "/v1/completions", body)
        assert fits(operation["requestBody"], body) == (reply.status == 200)
        assert fits(operation["responses"]["200" if reply.status == 200 else "default"], reply.json)
