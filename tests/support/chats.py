"""A front end with any chat template and markers, whose replies a test writes token by token."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
from transformers import PreTrainedTokenizerFast

from nemo_inference.engine.call import Caller
from nemo_inference.engine.grammar import GrammarCompiler
from nemo_inference.frontend.conversations import ToolTemplate
from nemo_inference.protocols.openai import chat
from nemo_inference.protocols.openai.messages import chat_prompt
from nemo_inference.protocols.openai.schemas import ChatBody
from nemo_inference.protocols.validation import from_parsed
from nemo_inference.query import Finish, Output, Ticket
from nemo_inference.tokenization.chat import ChatTemplate
from nemo_inference.tokenization.tokenizer import Tokenizer
from tests.support.models import byte_level_tokenizer

EOS = 2
USER = {"role": "user", "content": "Ring."}
PARAMETERS = {
    "type": "object",
    "properties": {
        "bell": {"type": "integer", "minimum": 1, "maximum": 9, "description": "Which."},
        "code": {"type": "string", "description": "Digits."},
        "more": {"type": "array", "items": {"enum": [True, 0.5]}, "maxItems": 2, "description": "Flags."},
        "tune": {"type": "string", "description": "Words."},
    },
    "required": ["bell"],
}
RING = {"type": "function", "function": {"name": "ring", "description": "Rings.", "parameters": PARAMETERS}}
STRICT_RING = {"type": "function", "function": RING["function"] | {"strict": True}}
ARGUMENTS = [{"bell": 2, "code": "007", "more": [True, 0.5], "tune": 'a "}]" ö\n<b>, c:'}, {"bell": 3, "code": "12"}]

_trained = cache(lambda: byte_level_tokenizer().backend_tokenizer.to_str())


class BarredError(Exception):
    """The query's mask does not allow the script's next token."""


class Chat:
    def __init__(self, frontend, template, special=(), added=()):
        """`frontend` lends its engine, which runs nothing."""
        backend = type(frontend.tokenizer.source.backend_tokenizer).from_str(_trained())
        source = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
        source.add_tokens(list(added))
        source.add_tokens(list(special), special_tokens=True)
        self.tokenizer = tokenizer = Tokenizer(source)
        self.template = ToolTemplate(ChatTemplate(tokenizer, template), tokenizer)
        shared = {"architecture": replace(frontend.architecture, vocab_size=tokenizer.size), "tokenizer": tokenizer}
        prompts = replace(frontend.prompts, chat=self.template, longest_prompt=100_000, **shared)
        self.frontend = replace(
            frontend, prompts=prompts, grammars=GrammarCompiler(tokenizer.to_json(), [EOS]), **shared
        )

    def prompt(self, *messages, **fields):
        return self.tokenizer.decode(self._prepare(messages, fields)[0].queries[0].prompt, special_tokens=True)

    def reply(self, script, *messages, rng=None, **fields):
        """The model says `script`, and takes any token that is the only one allowed. With `rng` it says anything."""
        generation, writer = self._prepare(messages, fields)
        [query], outputs = generation.queries, []
        wanted = self.tokenizer.encode(script) if isinstance(script, str) else list(script)
        tokens = list(query.prompt)
        while not (outputs and outputs[-1].finish):
            token, mask = wanted[0] if wanted else EOS, allowed(query, self.tokenizer.size)
            if rng and not (wanted and mask[token]):
                token, wanted = rng.choice(np.flatnonzero(mask).tolist()), []
            elif mask[token]:
                wanted = wanted[1:]
            elif mask.sum() == 1:
                token = int(mask.argmax())
            else:
                raise BarredError(self.tokenizer.decode([*tokens[len(query.prompt) :], token], special_tokens=True))
            tokens.append(token)
            stops = token in query.stop_ids or any(rule(tokens) for rule in query.stop_rules)
            finish = Finish.STOP if stops else Finish.LENGTH if len(outputs) + 1 == query.max_tokens else None
            outputs.append(Output(Ticket(0, 0), token, finish=finish))
        whole = writer.whole(generation.result_from([outputs], {}))
        [choice] = whole["choices"]
        self.usage, self.finish_reason = whole["usage"], choice["finish_reason"]
        calls = [it["function"] for it in choice["message"].get("tool_calls", [])]
        calls = [(it["name"], json.loads(it["arguments"])) for it in calls if self.finish_reason != "length"]
        return choice["message"].get("reasoning_content"), choice["message"]["content"], calls

    def written(self, message, ends, **fields):
        """What the model writes in its turn, by its own template, for this message of the assistant's."""
        prompt, whole = (
            self._render([USER], fields),
            self._render([USER, message], fields | {"add_generation_prompt": False}),
        )
        start = next((n for n, it in enumerate(prompt) if whole[n : n + 1] != it), len(prompt))
        if start < len(prompt) and whole[start - 1] in "<t":  # the prompt's <think> beside the history's <tool_call>
            start = whole.rindex("<", 0, start)
        text = whole[start:]
        return text[: min(at for at in [len(text), *map(text.find, ends)] if at >= 0)]

    def _render(self, messages, fields):
        conversation = chat_prompt(from_parsed(ChatBody, {"messages": messages, **fields})).conversation
        return self.tokenizer.decode(self.template.encode(self.template.adapt(conversation)), special_tokens=True)

    def _prepare(self, messages, fields):
        body = from_parsed(ChatBody, {"messages": [*messages] or [USER], **fields})
        request, writer = chat.translate(self.frontend, body)
        return self.frontend.prepare(request, Caller()), writer


def allowed(query, size):
    if not query.grammar:
        return np.ones(size, bool)
    [bits], [error] = query.grammar.masks([query.grammar])
    assert error is None
    return np.unpackbits(bits, count=size, bitorder="little").view(bool)


def calling(arguments, **fields):
    calls = [{"name": "ring", "arguments": json.dumps(it)} for it in arguments]
    tool_calls = [{"id": f"a1b2c3d4{n}", "function": call} for n, call in enumerate(calls)]
    return {"role": "assistant", "tool_calls": tool_calls, **fields}


def check_round_trip(chat, text, thought, arguments):
    """The reply is read back, as the model's tokens and cut at every byte, with and without a grammar."""
    expected = thought, None, [("ring", it) for it in arguments]
    fields = {"tools": [RING], "separate_reasoning": True}
    assert chat.reply(text, **fields) == expected
    assert chat.finish_reason == "tool_calls"
    byte_ids = {data[0]: id for id in range(311) if len(data := chat.tokenizer.token_bytes(id)) == 1}
    assert chat.reply([byte_ids[byte] for byte in text.encode()], **fields) == expected
    return expected
