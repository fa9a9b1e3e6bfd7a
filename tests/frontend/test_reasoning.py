import random
from datetime import datetime

import pytest

from nemo_inference.errors import InvalidRequestError
from tests.support.chats import RING, STRICT_RING, USER, BarredError, Chat

TURNS = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:"
)
MARKERS = "<think>", "</think>"
DRAFT = 'Maybe {"name": "ring", "arguments": {"bell": 2}} would do, but no.'
JSON_MODE = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module", params=["added", "special", "text"])
def opened(request, tiny):
    """Its template opens the thought. The markers are tokens of either kind, or several ordinary ones."""
    tokens = {"added": [">{"]} if request.param == "text" else {request.param: MARKERS}
    return Chat(tiny.frontend, TURNS + "<think>\n{% endif %}", **tokens)


@pytest.fixture(scope="module")
def hybrid(tiny):
    """The model opens the thought, unless the template has closed it."""
    switch = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    return Chat(tiny.frontend, TURNS + switch + "{% endif %}", added=MARKERS)


@pytest.mark.parametrize("tool", [RING, STRICT_RING])
def test_a_call_that_was_only_considered_is_no_call(opened, tool):
    text = f"{DRAFT}</think>I will not ring."
    assert opened.reply(text, tools=[tool]) == (None, text, [])
    assert opened.reply(text, tools=[tool], separate_reasoning=True) == (DRAFT, "I will not ring.", [])
    assert opened.reply(DRAFT, tools=[tool], separate_reasoning=True, rng=random.Random(0), max_tokens=70)[2] == []


def test_a_grammar_begins_after_the_thought_which_stays_out_of_the_content(opened):
    assert opened.reply('Hm.\n</think>\n\n{"a": 1}', **JSON_MODE) == ("Hm.", '{"a": 1}', [])
    assert opened.reply("Hm.</think>\nx", guided_regex="\nx") == ("Hm.", "\nx", [])
    call = '{"name": "ring", "arguments": {"bell": 3}}'
    assert opened.reply(f"{DRAFT}</think>\n{call}", tools=[RING], tool_choice="required") == (
        DRAFT,
        None,
        [("ring", {"bell": 3})],
    )
    for barred in "Hm.</think>Prose", "Never closed":
        with pytest.raises(BarredError):
            opened.reply(barred, **JSON_MODE)


def test_no_token_lies_across_the_end_of_the_thought_and_the_start_of_the_grammar(tiny):
    chat = Chat(tiny.frontend, TURNS + "<think>\n{% endif %}", added=[">{"])
    assert chat.reply("a>{</think>\n{}", **JSON_MODE) == ("a>{", "{}", [])
    with pytest.raises(BarredError):
        chat.reply("a</think>{}", **JSON_MODE)


@pytest.mark.parametrize("budget", [0, 3])
def test_a_budget_closes_the_thought(opened, budget):
    fields = {"thinking_token_budget": budget, "separate_reasoning": True}
    assert opened.reply("QRSXYZ", **fields) == ("QRS"[:budget] or None, "QRSXYZ"[budget:], [])
    closing = len(opened.tokenizer.encode("</think>"))
    assert opened.usage["completion_tokens_details"] == {"reasoning_tokens": budget + closing}
    assert opened.reply("Q</think>XYZ", **fields | {"thinking_token_budget": 99})[:2] == ("Q", "XYZ")


def test_a_thought_that_a_template_cannot_turn_off_is_closed_at_once(opened):
    assert opened.reply("Yes.", reasoning_effort="none", separate_reasoning=True) == (None, "Yes.", [])


def test_the_thought_is_in_the_content_unless_it_is_asked_to_be_separate(hybrid):
    text = "<think>\nQ\n</think>\n\nA <think> tag."
    assert hybrid.reply(text) == (None, text, [])
    assert hybrid.usage["completion_tokens_details"] == {"reasoning_tokens": 5}
    assert hybrid.reply(text, separate_reasoning=True) == ("Q", "A <think> tag.", [])
    assert hybrid.reply(text, include_reasoning=False) == (None, "A <think> tag.", [])
    assert hybrid.reply(text, separate_reasoning=True, max_tokens=3) == ("Q", "", [])


def test_under_a_grammar_a_model_may_open_a_thought_only_if_that_is_separate(hybrid):
    text = "<think>Q</think>\n\n{}"
    assert hybrid.reply(text, separate_reasoning=True, **JSON_MODE) == ("Q", "{}", [])
    assert hybrid.reply("{}", separate_reasoning=True, **JSON_MODE) == (None, "{}", [])
    assert hybrid.reply("<think>Q</think>A", guided_regex="<think>Q</think>[AB]") == (None, "<think>Q</think>A", [])
    for fields in {}, {"separate_reasoning": True, "reasoning_effort": "none"}:
        with pytest.raises(BarredError):
            hybrid.reply(text, **JSON_MODE, **fields)


def test_a_continued_message_may_be_inside_its_thought(hybrid):
    fields = {"continue_final_message": True, "separate_reasoning": True}
    assert hybrid.reply("b</think>c", USER, {"role": "assistant", "content": "<think>a"}, **fields)[:2] == ("b", "c")
    assert hybrid.reply("b", USER | {"content": "<think>"}, separate_reasoning=True)[:2] == (None, "b")


def test_mistral_s_special_markers_are_shown_and_taken_back(tiny):
    parts = "{% for p in m.content %}{{ '[THINK]' + p.thinking + '[/THINK]' if 'thinking' in p else p.text }}"
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        + parts
        + "{% endfor %}{% endif %}{% endfor %}"
    )
    chat, text = Chat(tiny.frontend, template, special=["[THINK]", "[/THINK]"]), "[THINK]Hm.[/THINK]Yes."
    assert chat.reply(text) == (None, text, [])
    assert chat.reply(text, separate_reasoning=True) == ("Hm.", "Yes.", [])
    assert chat.reply(text, stop="[/THINK]") == (None, "[THINK]Hm.", [])
    for message in {"content": text}, {"content": "Yes.", "reasoning": "Hm."}:
        chat.reply("", {"role": "assistant", **message})
        assert chat.usage["prompt_tokens"] == len(chat.tokenizer.encode(text))


def test_effort_sets_what_the_template_has_and_is_refused_where_it_has_nothing(tiny, hybrid, opened):
    assert Chat(tiny.frontend, "Effort {{ reasoning_effort }}").prompt(reasoning_effort="high") == "Effort high"
    assert Chat(tiny.frontend, "On {{ thinking }}").prompt(reasoning_effort="low") == "On True"
    assert hybrid.prompt(reasoning_effort="none").endswith("</think>\n\n")
    assert hybrid.prompt(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}) == hybrid.prompt()
    with pytest.raises(InvalidRequestError, match="reasoning_effort: this model's chat template has no such"):
        opened.prompt(reasoning_effort="high")


def test_a_stopped_clock_is_the_one_that_a_template_reads(tiny):
    chat = Chat(tiny.frontend, "{% macro day() %}{{ strftime_now('%d %b %Y') }}{% endmacro %}{{ day() }}")
    chat.frontend = chat.frontend.at(datetime(2001, 2, 3))
    assert chat.prompt() == "03 Feb 2001"
