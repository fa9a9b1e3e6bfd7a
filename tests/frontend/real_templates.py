"""The round trip through published chat templates, for `scripts/check_templates`, which names their folder."""

import os
import random
import re
from datetime import datetime
from pathlib import Path

import pytest

from nemo_inference.frontend import formats
from tests.support.chats import ARGUMENTS, RING, STRICT_RING, USER, Chat, calling, check_round_trip

# Those of the families that we serve, by the names that llama.cpp gives their files.
SERVED = r"SmolLM3|istral|Nemotron|Hermes|Qwen-|Qwen3[-.][C5]|R1-Distill|V3\.1|-gemma-|granite|Llama-3|Phi|oss-"
FILES = sorted(it for it in Path(os.environ["TEMPLATES"]).glob("*.jinja") if re.search(SERVED, it.name))
ENDS = ["</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<end_of_turn>", "<SPECIAL_12>"]
ENDS += ["<|tool_response>", "<|return|>", "<\uff5cend▁of▁sentence\uff5c>"]


def test_the_folder_has_templates():
    assert FILES


@pytest.mark.parametrize("file", FILES, ids=lambda it: it.stem)
def test_a_template_s_calls_are_read_back(tiny, file):
    source = file.read_text()
    markers = [it for it in formats.SYMBOLS if it in source and (it[0] == "[" or "|" in it or not it.isascii())]
    harmony = "<|channel|>" in source
    markers = [it for it in markers if it != "<|end|>"] + ["<|end|>", "<|constrain|>"] * harmony
    chat, ends = Chat(tiny.frontend, source, special=markers), ENDS + ["<|end|>"] * (not harmony)
    arguments = ARGUMENTS[:1] if harmony or "single tool-calls" in source else ARGUMENTS
    text = chat.written(calling(arguments, reasoning_content="Pondering"), ends, tools=[RING])
    thought = "Pondering" if "Pondering" in text else None
    prompt = chat.prompt(tools=[RING])
    if prompt.rstrip().endswith("<think>") and not thought:
        text, thought = "Pondering</think>" + text.rpartition("</think>")[2], "Pondering"
    elif prompt.rstrip().endswith(("</think>", "<channel|>")):
        text, thought = re.split("</think>|<channel\\|>", text)[-1], None
    check_round_trip(chat, text.rstrip(), thought, arguments)
    assert "Rings." in prompt
    chat.frontend = chat.frontend.at(datetime.now())
    assert chat.prompt(tools=[RING]) == prompt
    results = [{"role": "tool", "tool_call_id": f"a1b2c3d4{n}", "content": "Dong"} for n in range(2)]
    assert chat.prompt(USER, calling(ARGUMENTS), *results, tools=[RING]).count("Dong") == 2

    bell = {
        "type": "object",
        "properties": {"bell": {"enum": [1, 2], "type": "integer", "description": "Which."}},
        "required": ["bell"],
    }
    tool = {"function": STRICT_RING["function"] | {"parameters": bell}}
    fields = {"tools": [tool], "tool_choice": "required", "separate_reasoning": True, "thinking_token_budget": 4}
    assert chat.reply("", rng=random.Random(0), **fields)[2] in ([("ring", {"bell": 1})], [("ring", {"bell": 2})])
