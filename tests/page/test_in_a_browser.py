import base64
import io
import json
import logging
import math
import random
import re

import pytest
from playwright.sync_api import expect
from werkzeug import Request, Response
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from nemo_inference.compat import script_config, web_server
from nemo_inference.server.app import create_app
from nemo_inference.server.listener import Listener
from nemo_inference.server.policy import Policy
from tests.support.browsers import run_curl
from tests.support.runners import Gate, Scripted
from tests.support.servers import in_process, listening, read_reply, until

MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>&amp;</b>\n\ndata: [DONE]\n\n  東京 "
GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw==")
BACKGROUNDS = "spans => spans.map(span => getComputedStyle(span).backgroundColor)"


@pytest.fixture(scope="module")
def scripted(tiny_model):
    with in_process(tiny_model, Scripted) as server:
        yield server


def content(reply):
    return reply["choices"][0]["message"]["content"]


def test_a_chat_sends_its_settings_and_history_and_shows_what_the_api_answers(visit, tiny):
    tab, settings = (
        visit(tiny.url),
        {"temperature": 0.5, "top_p": 0.8, "top_k": 9, "repetition_penalty": 1.1, "seed": 3},
    )
    tab.set(**settings, system="be quick", stop="zzz\n\na\\nb")
    settings |= {"max_tokens": 12, "stop": ["zzz", "a\nb"]}
    messages = [{"role": "system", "content": "be quick"}]
    for text in "the fox", "a dog":
        tab.say(text)
        messages.append({"role": "user", "content": text})
        assert tab.posted[-1].items() >= (settings | {"messages": messages}).items()
        assert tab.answer() == content(tiny.chat(*messages, **settings))
        messages.append({"role": "assistant", "content": tab.answer()})
    expect(tab.replies.last).to_contain_text(re.compile("12 tokens · .*hit the limit · seed 3"))
    tab.set(seed=4)
    tab.button("Again").click()
    tab.wait()
    assert tab.answer() == content(tiny.chat(*messages[:-1], **settings | {"seed": 4})) != messages[-1]["content"]
    assert tab.replies.count() == 2
    tab.button("Clear").click()
    tab.say("stone")
    assert [message["content"] for message in tab.posted[-1]["messages"]] == ["be quick", "stone"]
    expect(tab.page.get_by_text("Add an image")).to_be_hidden()


def test_a_model_with_no_template_opens_on_completion_whose_tokens_are_shaded_by_probability(visit, distilgpt2):
    tab, prompt = visit(distilgpt2.url), "One, two, three,"
    tab.set(temperature=0, max_tokens=6)
    tab.say(prompt)
    [choice] = distilgpt2.complete(prompt, temperature=0, max_tokens=6, logprobs=5)["choices"]
    scores, tokens = choice["logprobs"], tab.page.locator(".token")
    assert (tab.answer(), tokens.all_text_contents()) == (prompt + choice["text"], scores["tokens"])
    strengths = [float(re.findall(r"[\d.]+", colour)[3]) for colour in tokens.evaluate_all(BACKGROUNDS)]
    by_probability = [strength for _, strength in sorted(zip(scores["token_logprobs"], strengths, strict=True))]
    assert by_probability == sorted(strengths, reverse=True) != sorted(strengths)
    tokens.first.hover()
    cells = tab.page.locator("#odds td").all_text_contents()
    odds = {json.loads(text): float(share[:-1]) / 100 for text, share in zip(cells[::2], cells[1::2], strict=True)}
    assert odds == pytest.approx({text: math.exp(it) for text, it in scores["top_logprobs"][0].items()}, abs=6e-4)
    tab.page.get_by_label("Shade tokens").uncheck()
    assert set(tokens.evaluate_all(BACKGROUNDS)) == {"rgba(0, 0, 0, 0)"}
    tab.button("Send").click()  # the prompt is still in its box
    tab.wait()
    assert (tab.replies.count(), tab.answer(), "logprobs" in tab.posted[-1]) == (2, prompt + choice["text"], False)
    tab.choose("Chat")
    expect(tab.page.get_by_text("this model has no chat template")).to_be_visible()


def test_markup_from_either_side_stays_text(visit, scripted):
    scripted.runner.script = scripted.frontend.tokenizer.encode(MARKUP)
    tab = visit(scripted.url)
    tab.set(max_tokens=200)
    for shaded in True, False:
        tab.page.get_by_label("Shade tokens").set_checked(shaded)
        for mode, before in ("Chat", ""), ("Completion", MARKUP):
            tab.choose(mode)
            tab.say(MARKUP)
            assert tab.answer() == before + MARKUP
    assert tab.page.locator(".message .words").all_text_contents() == [MARKUP] * 2
    assert tab.page.locator("#scroller :is(img, b)").count() == 0
    with pytest.raises(Exception, match="TrustedHTML"):
        tab.page.evaluate("document.body.innerHTML = 'even a slip in the code'")
    tab.faults.clear()


def test_a_reply_streams_until_it_is_stopped_and_the_batch_view_follows(visit, tiny_model, caplog):
    caplog.set_level(logging.INFO, "nemo_inference")
    with in_process(tiny_model, lambda runner: Gate(Scripted(runner)), max_batch_size=1, kv_cache_tokens=128) as server:
        gate, tab = server.runner, visit(server.url)
        gate._runner.script = server.frontend.tokenizer.encode("the" + " 1" * 50)
        now = {name: tab.page.locator(f"[data-now={name}]") for name in ("running", "waiting", "rate", "cache")}
        tab.set(max_tokens=100)
        tab.start("a")
        gate.held()
        other = server.send("POST", "/v1/completions", {"prompt": "a", "max_tokens": 1})
        for name, text in {"waiting": "1", "running": "1", "cache": "25%", "rate": "0"}.items():
            expect(now[name]).to_have_text(text)
        gate.release()
        expect(tab.replies.last.locator(".words")).to_have_text("the")
        tab.button("Stop").click()
        expect(tab.replies.last).to_contain_text("stopped")
        until(lambda: gate.release() or "error=cancelled" in caplog.text)
        gate.open()
        assert read_reply(other).status == 200
        expect(now["running"]).to_have_text("0")
        for line in now:  # each has been above its floor
            heights = re.findall(r",(0\.\d+)", tab.page.locator(f"[data-line={line}]").get_attribute("d"))
            assert min(map(float, heights)) < max(map(float, heights)), line
        tab.set(max_tokens=1)
        tab.say("go on")
        assert [message["content"] for message in tab.posted[-1]["messages"]] == ["a", "the", "go on"]
    expect(tab.page.locator("#link")).to_have_text("no answer")
    tab.say("anyone?")
    expect(tab.problem).to_have_text("The server does not answer.")


def test_a_message_that_gets_no_reply_comes_back_to_its_box(visit, tiny_model):
    with in_process(tiny_model, Gate) as server:
        tab, gate = visit(server.url), server.runner
        tab.say(long := "fox " * 800)
        expect(tab.problem).to_contain_text("the model's context holds 700 tokens")
        expect(tab.box).to_have_value(long)
        tab.start("the fox")
        gate.held()
        tab.page.keyboard.press("Escape")
        expect(tab.box).to_have_value("the fox")
        assert (tab.page.locator("article").count(), tab.problem.text_content()) == (0, "")
        tab.set(top_p=2)
        tab.say("the fox")
        expect(tab.page.get_by_label("Top-p")).to_be_focused()
        assert len(tab.posted) == 2
        gate.open()


def test_an_error_inside_a_stream_is_shown_and_the_text_so_far_is_kept(visit, tiny_model):
    with in_process(tiny_model, lambda runner: Gate(Scripted(runner))) as server:
        tab, gate = visit(server.url), server.runner
        gate._runner.script = server.frontend.tokenizer.encode("the fox")
        tab.start("a")
        gate.held()
        gate.release()
        expect(tab.replies.last.locator(".words")).to_have_text("the")
        server.engine.stop()
        gate.open()
        expect(tab.problem).to_have_text("the server is shutting down")
        expect(tab.replies.last).to_contain_text(re.compile("the.*broken off"))


def test_the_keyboard_reaches_everything(visit, scripted):
    scripted.runner.script = scripted.frontend.tokenizer.encode("123")
    tab = visit(scripted.url, ready=False)
    tab.wait()
    keys = tab.page.keyboard
    for key in "a", "Shift+Enter", "b", "Enter":
        keys.press(key)
    expect(tab.button("Again")).to_be_visible()
    assert tab.posted[-1]["messages"] == [{"role": "user", "content": "a\nb"}]
    keys.press("Shift+Tab")
    keys.press("Enter")
    expect(tab.page.get_by_role("dialog", name="The same request")).to_be_visible()
    for key in "Escape", *["Shift+Tab"] * 3, "ArrowRight", "ArrowRight":
        keys.press(key)
    expect(tab.page.locator("#odds .chosen")).to_contain_text('"2"')
    for key in "Shift+Tab", "ArrowRight", "Tab", "Tab", "Enter":  # to the other mode, and its second example
        keys.press(key)
    expect(tab.replies.last).to_contain_text("The lighthouse keeper")
    tab.wait()
    for key in "Control+a", "c", "Enter", "d", "Control+Enter":
        keys.press(key)
    expect(tab.replies).to_have_count(2)
    assert tab.posted[-1]["prompt"] == "c\nd"


def luminance(colour):
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [it / 12.92 if it <= 0.04045 else ((it + 0.055) / 1.055) ** 2.4 for it in channels]
    return sum(weight * it for weight, it in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


def test_it_fits_a_small_phone_and_can_be_read_in_light_and_dark(visit, scripted):
    scripted.runner.script = scripted.frontend.tokenizer.encode("w" * 300)
    tab = visit(scripted.url, viewport={"width": 320, "height": 568}, is_mobile=True, has_touch=True)
    tab.set(max_tokens=400)
    tab.say("m" * 200)
    expect(tab.button("curl")).to_be_in_viewport()  # the view has followed the reply
    tab.page.locator(".token").last.tap()
    expect(tab.page.locator("#odds")).to_be_in_viewport(ratio=1)
    too_wide = "all => all.filter(it => it.getBoundingClientRect().right > 320).map(it => it.outerHTML)"
    assert tab.page.locator("body *:not(path)").evaluate_all(too_wide) == []
    for scheme in "light", "dark":
        tab.page.emulate_media(color_scheme=scheme)
        [ground] = map(luminance, tab.page.locator("aside").evaluate_all(BACKGROUNDS))
        assert (ground > 0.5) == (scheme == "light")
        for colour in tab.page.locator("aside *").evaluate_all("all => all.map(it => getComputedStyle(it).color)"):
            darker, lighter = sorted([ground, luminance(colour)])
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, colour


def test_behind_a_key_it_asks_once_and_its_curl_line_gets_the_same_answer(visit, tiny_model, tmp_path):
    with in_process(tiny_model, policy=Policy(api_key=("sesame",))) as server:
        tab = visit(server.url, ready=False)
        tab.enter_key("barley")
        expect(tab.page.get_by_text("does not know that key")).to_be_visible()
        tab.enter_key(" sesame ")
        tab.wait()
        tab.page.reload()
        tab.wait()
        tab.set(max_tokens=12, temperature=2)
        odd = [*"'\"\\`$!%;&|<>*#\n\t\x1b\x7f\x9b é東😀", "$(touch a)", "`touch b`", "'\\''"]
        tab.say("".join(random.Random(0).sample(odd * 3, 3 * len(odd))))
        line = tab.copy_curl()
        assert line.isprintable()
        assert "sesame" not in line
        assert run_curl(line, tmp_path, API_KEY="sesame") == tab.answer()
        assert not list(tmp_path.iterdir())


def seeing(app, bodies):
    """Says that the model takes images, and hands it their lengths instead."""

    @Request.application
    def wrapper(request):
        if request.path == "/v1/chat/completions":
            bodies.append(body := json.loads(request.data))
            messages = [{**it, "content": str(len(str(it["content"])))} for it in body["messages"]]
            data = json.dumps(body | {"messages": messages}).encode()
            request.environ.update({"wsgi.input": io.BytesIO(data), "CONTENT_LENGTH": str(len(data))})
        if request.path != "/v1/models":
            return app  # a stream cannot be buffered, since it writes to its connection itself
        response = Response.from_app(app, request.environ, buffered=True)
        response.data = json.dumps({"data": [response.json["data"][0] | {"input_modalities": ["text", "image"]}]})
        return response

    return wrapper


def test_images_go_as_data_urls_where_the_model_takes_them_even_under_a_prefix(visit, tiny, tmp_path):
    bodies, files = [], {"<b>.GIF": GIF, "gone.gif": GIF, "long.gif": GIF + bytes(200_000), "notes.txt": b"a"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with (tmp_path / "huge.png").open("wb") as huge:
        huge.truncate(25 << 20)
    proxy = DispatcherMiddleware(NotFound(), {"/a/prefix": seeing(create_app(tiny.frontend, Policy()), bodies)})
    with listening(Listener("127.0.0.1", 0), proxy) as url:
        tab = visit(f"{url}/a/prefix/")
        with tab.page.expect_file_chooser() as chooser:
            tab.button("Add an image").click()
        chooser.value.set_files([tmp_path / name for name in files])
        expect(tab.problem).to_have_text("notes.txt is not a PNG, JPEG, WebP or GIF image.")
        tab.page.set_input_files("#files", tmp_path / "huge.png")
        expect(tab.problem).to_have_text("huge.png is too large; the limit is 24 MiB.")
        tab.button("Remove gone.gif").click()
        tab.say("what is it?")
        expect(tab.problem).to_be_empty()
        urls = ["data:image/gif;base64," + base64.b64encode(files[name]).decode() for name in ("<b>.GIF", "long.gif")]
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        assert bodies[0]["messages"] == [{"role": "user", "content": [*parts, {"type": "text", "text": "what is it?"}]}]
        expect(tab.page.get_by_alt_text("<b>.GIF")).to_have_js_property("naturalWidth", 1)
        tab.page.get_by_label("low detail").check()
        paste = """(box, bytes) => {
            const clipboardData = new DataTransfer();
            clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted", {type: "image/gif"}));
            box.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
        }"""
        tab.box.evaluate(paste, list(GIF))
        expect(tab.button("Remove pasted")).to_be_visible()
        tab.say("")
        first, _, last = (message["content"] for message in bodies[1]["messages"])
        assert (len(first), last) == (3, [{"type": "image_url", "image_url": {"url": urls[0], "detail": "low"}}])
        assert run_curl(tab.copy_curl(), tmp_path) == tab.answer()  # too long for one argument
        assert bodies[2].items() < bodies[1].items()
        tab.choose("Completion")
        expect(tab.page.get_by_text("Add an image")).to_be_hidden()


@pytest.mark.parametrize("keys", [(), ("sesame",)], ids=["no key", "a key"])
def test_nemo_s_chat_page_has_its_names_and_works_behind_its_login(visit, tiny, keys):
    line = "gpt_model_file=m server=True web_server=True web_port=0 chat=True password=pw chatbot_config.assistant=Ada"
    listener = Listener("127.0.0.1", 0)
    url = web_server.add_page(listener, script_config.read(line.split())[1])
    with listening(listener, create_app(tiny.frontend, Policy(api_key=keys))):
        tab = visit(url.replace("//", "//test:pw@"), ready=False)
        for key in keys:
            tab.enter_key(key)
        tab.wait()
        tab.set(max_tokens=2)
        tab.say("the fox")
        assert tab.page.locator("article h2").all_text_contents() == ["User", "Ada"]
        assert tab.posted[0]["messages"][0]["content"].startswith("The assistant answers")
        access = '-H "Authorization: Bearer $API_KEY"' if keys else "-u 'test'"
        assert tab.copy_curl().startswith(f"curl -sS '{url}/v1/chat/completions' {access} ")
