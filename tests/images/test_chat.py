import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_inference.frontend import images
from nemo_inference.images.tower import Tower
from nemo_inference.server.policy import Policy
from nemo_inference.settings import KernelChoice
from tests.support import batches
from tests.support.images import Reference, assert_answers_as, image_part, noise, saved, user
from tests.support.models import TEMPLATE
from tests.support.servers import PATIENCE, in_process, read_reply, together, until

CHAT = "/v1/chat/completions"
SEEDED = {"max_tokens": 12, "seed": 3, "logprobs": True}


@pytest.fixture(scope="module")
def reference(vision_model):
    return Reference(vision_model)


class Watch:
    """Counts the tiles that the tower starts, and holds each after the first `free` until `go` is set."""

    def __init__(self):
        self.tiles, self.free, self.go, self.left = 0, float("inf"), threading.Event(), threading.Event()
        self._lock = threading.Lock()

    def enter(self, check):
        with self._lock:
            self.tiles += 1
            is_held = self.tiles > self.free
        try:
            while is_held and not self.go.wait(0.01):
                check()
        except Exception:
            self.left.set()
            raise


@pytest.fixture
def watch(monkeypatch):
    watch, real = Watch(), Tower.embed

    def embed(self, pixels, check):
        watch.enter(check)
        return real(self, pixels, check)

    monkeypatch.setattr(Tower, "embed", embed)
    yield watch
    watch.go.set()


def choices(server, *messages, **fields):
    return server.chat(*messages, **SEEDED | fields)["choices"]


def test_the_responses_and_messages_apis_see_an_image_as_chat_does(seeing):
    url = image_part(noise(50))["image_url"]["url"]
    chat = seeing.chat(user("a", noise(50)), max_tokens=12, seed=3)
    expected = chat["choices"][0]["message"]["content"]
    parts = [{"type": "input_text", "text": "a"}, {"type": "input_image", "image_url": url}]
    body = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 12, "seed": 3}
    assert seeing.ok("POST", "/v1/responses", body).json["output"][0]["content"][0]["text"] == expected
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    body = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image", "source": source}]}]
    }
    assert (
        seeing.ok("POST", "/v1/messages", body | {"max_tokens": 12, "seed": 3}).json["content"][0]["text"] == expected
    )
    assert seeing.ok("POST", "/v1/messages/count_tokens", body).json == {"input_tokens": chat["usage"]["prompt_tokens"]}


def refusal(server, *messages, **fields):
    reply = server.request("POST", CHAT, {"messages": messages, **fields})
    assert reply.status == 400, reply.data
    return reply.json["error"]


@pytest.mark.parametrize(
    ("parts", "detail"),
    [
        (["the fox"], "auto"),
        ([noise(1), "the fox"], "low"),
        (["a dog", noise(2, 31, 90)], "high"),
        ([noise(3, 64, 64), noise(4, 200, 9), "red and", noise(3, 64, 64), "blue"], "auto"),  # over a step's tokens
    ],
)
def test_greedy_answers_are_those_of_transformers(reference, seeing, parts, detail):
    assert_answers_as(reference, seeing, *parts, detail=detail)


def test_the_torch_back_end_takes_images_too(reference, vision_model):
    with in_process(vision_model, kernels=KernelChoice.TORCH, threads=1) as server:
        assert_answers_as(reference, server, noise(5), "the fox")


def test_no_bit_depends_on_company_preemption_threads_or_caches(seeing, vision_model):
    messages = [user(*[noise(n % 5, 20 + 9 * (n % 5))] * (1 + n % 3), "the fox " * n) for n in range(12)]
    expected = [choices(seeing, message) for message in messages]
    for threads in 1, 5:
        with in_process(vision_model, threads=threads, kv_cache_tokens=704) as server:
            assert together(lambda message: choices(server, message), messages) == expected
            assert choices(server, messages[4], n=3)[:1] == expected[4]


def test_the_same_words_with_another_image_get_another_answer(seeing):
    first, other, again = (choices(seeing, user(noise(seed), "the fox " * 30)) for seed in (10, 11, 10))
    assert first == again != other


def test_the_openai_package_streams_an_answer_and_the_model_says_that_it_sees(seeing, tiny):
    client, message = seeing.openai(), user(noise(12), "the fox")
    stream = client.chat.completions.create(model=seeing.frontend.name, messages=[message], stream=True, **SEEDED)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert text == choices(seeing, message)[0]["message"]["content"]
    assert client.models.list().data[0].input_modalities == ["text", "image"]
    assert tiny.openai().models.list().data[0].input_modalities == ["text"]


def test_an_image_is_encoded_once_for_callers_together_and_for_a_follow_up(seeing, watch):
    question = user(noise(20), "the fox")
    answer = together(lambda _: choices(seeing, question), range(4))[0][0]["message"]
    assert watch.tiles == 7
    choices(seeing, question, answer, user("and this", noise(21), detail="low"))
    assert watch.tiles == 8


def test_api_keys_share_no_embeddings(vision_model, watch):
    body, counts = {"messages": [user(noise(22), detail="low")], "max_tokens": 1}, []
    with in_process(vision_model, policy=Policy(api_key=("a", "b"))) as server:
        for key in "aab":
            assert server.request("POST", CHAT, body, Authorization=f"Bearer {key}").status == 200
            counts.append(watch.tiles)
    assert counts == [1, 1, 2]


def test_text_and_a_small_image_do_not_wait_for_a_large_one(seeing, watch):
    watch.free = 2
    with ThreadPoolExecutor() as pool:
        large = pool.submit(choices, seeing, user(noise(23)))
        until(lambda: watch.tiles == 3)
        watch.free = 4
        assert len(seeing.chat("the fox", max_tokens=5, ignore_eos=True, stream=True)) > 2
        choices(seeing, user(noise(24), detail="low"))
        assert not large.done()
        watch.go.set()
        assert large.result()


@pytest.mark.parametrize("seed", [25, 26], ids=["leaves", "times out"])
def test_encoding_stops_with_its_caller_and_the_next_goes_on_from_there(seeing, vision_model, watch, seed):
    watch.free, message = 3, user(noise(seed))
    connection = seeing.send("POST", CHAT, {"messages": [message], "timeout": 2 if seed == 26 else None})
    until(lambda: watch.tiles == 4)
    if seed == 26:
        assert read_reply(connection).status == 504
    connection.close()
    assert watch.left.wait(PATIENCE)
    watch.go.set()
    resumed = choices(seeing, message)
    assert watch.tiles == 8
    with in_process(vision_model) as fresh:
        assert choices(fresh, message) == resumed


def test_too_many_waiting_bytes_are_a_429_and_shutting_down_ends_the_wait(vision_model, watch, monkeypatch):
    monkeypatch.setattr(images, "MOST_WAITING_BYTES", len(saved(noise(27))) + 100)
    watch.free = 0
    with in_process(vision_model) as server:
        waiting = server.send("POST", CHAT, {"messages": [user(noise(27))]})
        until(lambda: watch.tiles)
        assert server.request("POST", CHAT, {"messages": [user(noise(28))]}).status == 429
        server.engine.stop_admitting()
        assert read_reply(waiting).status == 503


def test_text_cannot_pose_as_a_placeholder(seeing):
    placeholder = seeing.frontend.tokenizer.special_id("<image>")
    message = user("<image> <ima", "ge>", noise(30), "<fake_token_around_image><image>", detail="low")
    assert seeing.ok("POST", "/tokenize", {"messages": [message]}).json["tokens"].count(placeholder) == 16
    assert choices(seeing, message)
    assert seeing.complete("<image>")["usage"]["prompt_tokens"] == 1
    assert seeing.generate("<image>", tokens_to_generate=1)


def test_a_string_is_content_even_for_a_template_that_reads_only_parts(seeing):
    assert choices(seeing, "the fox") == choices(seeing, user("the fox"))


def test_tools_may_be_offered_with_images_and_return_them(seeing):
    call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": [image_part(noise(32), "low")]}
    messages = [user(noise(31), "the fox", detail="low"), {"role": "assistant", "tool_calls": [call]}, result]
    tools = [{"function": {"name": "look"}}]
    ids = seeing.ok("POST", "/tokenize", {"messages": messages, "tools": tools}).json["tokens"]
    text = seeing.frontend.tokenizer.decode(ids, special_tokens=True)
    assert text.count("<global-img>") == 2
    assert text.index("<tools>") < text.index("<image>") < text.index("<tool_response>") < text.rindex("<image>")
    assert seeing.chat(*messages, tools=tools, max_tokens=2)["usage"]["prompt_tokens"] == len(ids)


def test_a_bad_request_is_refused_before_the_tower_sees_any_of_it(seeing, watch):
    error = refusal(seeing, user(noise(40), "and", saved(noise(41))[:900]))
    assert (error["param"], "broken" in error["message"]) == ("messages[0].content[2].image_url.url", True)
    assert refusal(seeing, user(*[noise(42)] * 8))["code"] == "context_length_exceeded"
    assert "129 images; the limit is 128" in refusal(seeing, user(*[noise(43, 1, 1)] * 129))["message"]
    assert refusal(seeing, user(noise(44)), guided_regex="(")["param"] == "guided_regex"
    assert refusal(seeing, user(noise(45), detail="tiny"))["param"] == "messages[0].content[0].image_url.detail"
    assert watch.tiles == 0


def test_only_data_urls_are_taken(seeing, tmp_path):
    (path := tmp_path / "fox.png").write_bytes(saved(noise(46)))
    for url in str(path), path.as_uri(), f"{seeing.url}/health":
        error = refusal(seeing, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]})
        assert "the server fetches nothing and reads no path" in error["message"]


def test_a_text_model_refuses_an_image(tiny):
    assert refusal(tiny, user("a", noise(47)))["message"].startswith("messages[0].content[1]: it is an image")
    assert tiny.request("POST", "/tokenize", {"messages": [user(noise(47))]}).status == 400


def test_a_template_that_would_drop_an_image_is_refused(vision_model):
    with in_process(vision_model, chat_template=TEMPLATE) as server:
        assert "the chat template shows 0" in refusal(server, user(noise(48)))["message"]
        assert choices(server, "the fox")


def test_a_batch_file_s_images_get_the_live_answers_and_a_broken_one_spoils_no_other(vision_model, tmp_path):
    good = [{"messages": [user(noise(n), "the fox")], **SEEDED} for n in range(3)]
    broken = {"messages": [user(b"not an image")]}
    with in_process(vision_model, state_dir=tmp_path) as server:
        api = server.openai()
        batch = batches.ended(api, batches.submit(api, batches.batch_file([*good, broken], CHAT), CHAT))
        assert batches.choices(api, batch) == batches.live_choices(server, good, batch.seed, CHAT)
        assert [line["response"]["status_code"] for line in batches.lines(api, batch.error_file_id)] == [400]


def test_the_prefix_cache_knows_an_image_by_its_content(vision_model):
    with in_process(vision_model) as server:
        usages = [server.chat(user(noise(n), "the fox " * 30), max_tokens=1)["usage"] for n in (1, 2, 1)]
    whole_blocks = (usages[0]["prompt_tokens"] - 1) // 32 * 32
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, whole_blocks]
