"""What goes wrong around the page: slips of the hand, bad files, and a server that changes."""

import json
import math
import threading

import pytest
from playwright.sync_api import expect

from nemo_inference.images.tower import Tower
from nemo_inference.server.app import create_app
from nemo_inference.server.listener import Listener
from nemo_inference.server.policy import Policy
from tests.support.adapters import save_adapter
from tests.support.images import noise, save_tiny_vision, saved
from tests.support.runners import Gate, Scripted
from tests.support.servers import PATIENCE, in_process, listening

PNG = saved(noise(0))


@pytest.fixture(scope="module")
def scripted(tiny_model):
    with in_process(tiny_model, Scripted) as server:
        yield server


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = save_tiny_vision(tmp_path_factory.mktemp("vision"))
    with in_process(folder, served_model_name="an-organisation/a-vision-model-with-a-long-name") as server:
        yield server


def script(server, text):
    server.runner.script = server.frontend.tokenizer.encode(text)


def attach(tab, **files):
    payloads = [{"name": f"{name}.png", "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    tab.page.set_input_files("#files", payloads)


def test_after_a_restart_it_shows_the_new_model_and_a_gap(visit, tiny, seeing):
    with listening(Listener("127.0.0.1", 0), create_app(tiny.frontend, Policy())) as url:
        tab = visit(url)
        expect(tab.page.locator("#link")).to_have_text("live")
    expect(tab.page.locator("#link")).to_have_text("no answer")
    tab.say("anyone?")
    expect(tab.problem).to_have_text("The server does not answer.")
    with listening(Listener("127.0.0.1", int(url.rpartition(":")[2])), create_app(seeing.frontend, Policy())):
        facts = f"{seeing.frontend.name} · {seeing.frontend.prompts.longest_prompt:,} tokens of context"
        expect(tab.page.locator("#model")).to_have_text(facts)
        expect(tab.problem).to_be_empty()
        attach(tab, a=PNG)
        expect(tab.button("Remove a.png")).to_be_visible()
        expect(tab.button("Add an image")).to_be_visible()
        assert tab.page.locator("[data-line=rate]").get_attribute("d").count("M") == 2


def test_a_character_of_several_tokens_has_the_product_of_their_probabilities(visit, scripted):
    script(scripted, "a鸭")
    [choice] = scripted.complete("the", logprobs=5, max_tokens=12)["choices"]
    assert choice["logprobs"]["tokens"][1:4] == ["", "", "鸭"]
    scores = choice["logprobs"] | {"token_logprobs": [math.log(it) for it in (0.9, 0.1, 0.05, 0.4, 1)]}
    event = json.dumps({"choices": [choice | {"logprobs": scores}]})  # random weights give too little to display
    tab = visit(scripted.url)
    tab.page.route("**/v1/completions", lambda route: route.fulfill(body=f"data: {event}\n\ndata: [DONE]\n\n"))
    tab.choose("Completion")
    tab.say("the")
    tab.page.locator(".token", has_text="鸭").hover()
    expect(tab.page.locator("#odds .chosen td")).to_have_text(['"鸭"', "0.2%"])


def test_bad_images_are_refused_by_name_and_a_good_one_shows_as_work(visit, seeing, monkeypatch):
    tab = visit(seeing.url, viewport={"width": 320, "height": 568})
    attach(tab, text=b"only text", cut=PNG[:40])
    expect(tab.problem).to_have_text("text.png is not a PNG, JPEG, WebP or GIF image. cut.png is damaged.")
    facts = seeing.ok("GET", "/page/preset.json").json | {"mostBytes": 1 << 20}
    tab.page.route("**/preset.json", lambda route: route.fulfill(json=facts))
    with tab.page.expect_response("**/v1/models"):
        tab.page.evaluate("dispatchEvent(new Event('focus'))")
    may_go, embed = threading.Event(), Tower.embed
    monkeypatch.setattr(Tower, "embed", lambda *arguments: may_go.wait(PATIENCE) and embed(*arguments))
    attach(tab, one=(half := PNG + bytes(400_000)))
    expect(tab.button("Remove one.png")).to_be_visible()
    tab.start("a")
    expect(tab.replies.last).to_contain_text("Reading the images")
    expect(tab.page.locator("[data-now=waiting]")).to_have_text("1")
    may_go.set()
    tab.wait()
    assert seeing.stats()["num_requests_encoding_images"] == 0
    attach(tab, two=half)
    expect(tab.problem).to_contain_text("two.png does not fit")
    overflowing = "all => all.filter(it => it.scrollWidth > it.clientWidth).map(it => it.outerHTML)"
    assert tab.page.locator("header, h1, #model, .box .row, .box .row button").evaluate_all(overflowing) == []


def test_typed_text_is_neither_lost_nor_misread(visit, tiny):
    tab = visit(tiny.url)
    tab.set(temperature="0,5", max_tokens="1,000")
    tab.say("a draft")
    expect(tab.page.get_by_label("Max tokens")).to_be_focused()
    tab.set(max_tokens=2)
    tab.button("Why is the sky blue?").click()
    expect(tab.button("Again")).to_be_visible()
    [body] = tab.posted
    assert (body["temperature"], body["messages"][0]["content"]) == (0.5, "Why is the sky blue?")
    tab.button("Clear").dblclick()
    expect(tab.replies).to_have_count(0)
    tab.button("Undo").click()
    expect(tab.replies).to_have_count(1)
    tab.button("Send").click()
    expect(tab.replies).to_have_count(2)
    tab.wait()
    assert [it["content"] for it in tab.posted[-1]["messages"]][::2] == ["Why is the sky blue?", "a draft"]


def test_a_double_click_does_not_undo_itself_and_escape_does_one_thing(visit, tiny_model):
    with in_process(tiny_model, lambda runner: Gate(Scripted(runner))) as server:
        tab, gate = visit(server.url), server.runner
        gate._runner.script = server.frontend.tokenizer.encode("the fox")
        tab.choose("Completion")
        tab.box.fill("a")
        tab.button("Send").dblclick()
        gate.held()
        gate.release()
        tab.page.locator(".token").hover()
        expect(tab.page.locator("#odds")).to_be_visible()
        tab.page.keyboard.press("Escape")
        expect(tab.page.locator("#odds")).to_be_hidden()
        tab.button("Stop").dblclick(delay=100)
        expect(tab.replies).to_contain_text(["stopped"])
        tab.wait()
        assert len(tab.posted) == 1
        gate.open()


def test_a_resting_pointer_leaves_the_choice_to_the_keys(visit, scripted):
    script(scripted, "1" + "\nthe" * 50 + "2")
    tab = visit(scripted.url)
    tab.set(max_tokens=200)
    tab.say("a")
    tab.page.locator(".token", has_text="the").nth(45).click()
    for key, text in ("Home", '"1"'), ("End", '"2"'):
        tab.page.keyboard.press(key)
        tab.page.wait_for_timeout(300)  # the browser tells of what has scrolled under the pointer a little later
        assert tab.page.locator("#odds .chosen td").first.text_content() == text


@pytest.mark.parametrize("shaded", [True, False])
def test_a_thought_is_folded_above_its_answer(visit, scripted, shaded):
    script(scripted, "<think>\nthe fox\n</think>\n\nthe dog")
    tab = visit(scripted.url)
    tab.set(max_tokens=99)
    tab.page.get_by_label("Shade tokens").set_checked(shaded)
    tab.say("a")
    expect(thought := tab.page.locator("details .words")).to_be_hidden()
    tab.page.get_by_text("Reasoning").click()
    assert (thought.inner_text(), tab.answer()) == ("the fox", "the dog")
    assert "".join(tab.page.locator(".token").all_text_contents()) == "the foxthe dog" * shaded
    tab.say("b")
    assert tab.posted[-1]["messages"][1] == {"role": "assistant", "content": "the dog", "reasoning_content": "the fox"}


def test_a_chosen_adapter_answers_and_one_that_has_gone_is_not_swapped_for_the_base(visit, tiny_model, tmp_path):
    save_adapter(tmp_path, tiny_model)
    with in_process(tiny_model, policy=Policy(admin_key="admin"), lora=(f"poet={tmp_path}",)) as server:
        tab, answers = visit(server.url), []
        tab.choose("Completion")
        tab.set(temperature=0)
        for label, fields in ("None", {}), ("poet", {"model": "poet"}):
            tab.page.get_by_label("Adapter").select_option(label=label)
            tab.say("the fox")
            answers.append(server.complete("the fox", max_tokens=12, temperature=0, **fields)["choices"][0]["text"])
            assert tab.answer() == "the fox" + answers[-1]
        assert answers[0] != answers[1]
        gone = server.request("POST", "/v1/unload_lora_adapter", {"lora_name": "poet"}, Authorization="Bearer admin")
        assert gone.status == 200
        with tab.page.expect_response("**/v1/models"):
            tab.page.evaluate("dispatchEvent(new Event('focus'))")
        tab.say("the fox")
        expect(tab.problem).to_contain_text("this server has only")
        assert tab.posted[-1]["model"] == "poet"
