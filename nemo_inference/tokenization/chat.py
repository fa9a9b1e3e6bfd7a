"""Conversations to prompts, by the model's Jinja template, which transformers renders in a sandbox."""

import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from jinja2 import TemplateSyntaxError

from nemo_inference.errors import InvalidRequestError, StartupError
from nemo_inference.tokenization.tokenizer import Tokenizer

Content = str | list[dict[str, str]]

# transformers gives a template only plain data, so a macro takes the place of its function that reads the clock.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set it = namespace(text=part) %}"
    "{% for directive, value in stopped_clock.items() %}{% set it.text = it.text.replace(directive, value) %}"
    "{% endfor %}{{ it.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


def _directives(template: str, now: datetime) -> dict[str, str]:
    """What `strftime` makes of each of its directives that the template may use."""
    return {it: now.strftime(it) for it in re.findall(r"%[-_0^#]?[a-zA-Z]", template)}


def as_parts(content: Content) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    sanitize_control_tokens: bool = True  # only the template writes them: one spelled out in a message stays text
    now: datetime | None = None  # for a template that reads the clock, if not the present


class ChatTemplate:
    """A message's content is a string, or a list of parts if it has images. With `wants_parts`, always a list."""

    def __init__(self, tokenizer: Tokenizer, override: str | None, wants_parts: bool = False) -> None:
        self._source = tokenizer.source
        self._override = override
        self._wants_parts = wants_parts
        # Only special tokens are sanitised. Templates look for markers such as </think> in a message.
        self._source.chat_control_tokens = self._source.chat_control_tokens or []
        self._reserved = {
            "messages",
            "conversations",
            "self",
            *inspect.signature(self._source.apply_chat_template).parameters,
        }
        if override:
            with suppress(InvalidRequestError):  # a template may refuse this conversation and suit others
                self.render(Conversation([{"role": "user", "content": ""}]))

    @property
    def text(self) -> str:
        """Its Jinja source, or all of them if the model has several."""
        return str(self._override or self._source.chat_template or "")

    def render(self, conversation: Conversation) -> str:
        return str(self._apply(conversation, tokenize=False))

    def encode(self, conversation: Conversation) -> list[int]:
        return list(
            self._apply(conversation, sanitize_control_tokens=conversation.sanitize_control_tokens, return_dict=False)
        )

    def _apply(self, conversation: Conversation, **options: bool) -> Any:
        if not (self._override or self._source.chat_template):
            raise InvalidRequestError("messages", "this model has no chat template; load it with --chat-template")
        if reserved := sorted(self._reserved & conversation.variables.keys()):
            raise InvalidRequestError("chat_template_kwargs", f"{reserved[0]} cannot be set here")
        messages = conversation.messages
        if self._wants_parts:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        try:
            template, variables = self._override, conversation.variables
            if conversation.now and "strftime_now" in self.text:
                template = _STOPPED_CLOCK + self._source.get_chat_template(template, conversation.tools)
                variables = {**variables, "stopped_clock": _directives(template, conversation.now)}
            return self._source.apply_chat_template(
                messages,
                tools=conversation.tools,
                chat_template=template,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **options,
                **variables,
            )
        except TemplateSyntaxError as error:
            if self._override:  # found by the trial at start-up
                raise StartupError(f"--chat-template, line {error.lineno}: {error.message}") from error
            raise InvalidRequestError("messages", f"the model's chat template is broken: {error.message}") from None
        except Exception as error:  # a template is a program, and refuses its input in its own way
            raise InvalidRequestError("messages", f"the chat template refuses them: {str(error)[:500]}") from None
