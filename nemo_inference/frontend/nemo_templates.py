"""The two chat formats that a NeMo config can hold."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.errors import InvalidRequestError
from nemo_inference.tokenization.chat import Conversation
from nemo_inference.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MARKERS = ("system_turn_start", "turn_start", "label_start", "end_of_name", "end_of_turn")
_PLACEHOLDER = re.compile(r"\{_([A-Za-z]\w*)_\}")


class Template(Protocol):
    def render(self, conversation: Conversation) -> str: ...

    def encode(self, conversation: Conversation) -> list[int]: ...


def templates(checkpoint: Checkpoint) -> tuple[Template, Template]:
    """The templates for the OpenAI API and for `sentences`. Each falls back on the other's, and then on Jinja."""
    turns = roles = None
    if markers := _entry(checkpoint.nemo_config, "data", "chat_prompt_tokens"):
        if missing := [name for name in _MARKERS if not isinstance(markers.get(name), str)]:
            log.warning("the config's data.chat_prompt_tokens is not used, because it lacks %s", missing[0])
        else:
            turns = TurnFormat(checkpoint.tokenizer, *(markers[name] for name in _MARKERS))
    if patterns := _entry(checkpoint.nemo_config, "tokenizer", "chat_template", "roles"):
        prefix = checkpoint.nemo_config["tokenizer"]["chat_template"].get("prefix") or ""
        roles = RoleFormat(checkpoint.tokenizer, str(prefix), {str(role): str(patterns[role]) for role in patterns})
    return turns or roles or checkpoint.chat_template, roles or turns or checkpoint.chat_template


def _entry(config: Any, *keys: str) -> Mapping[str, Any]:
    for key in keys:
        if not isinstance(config := config.get(key), Mapping):
            return {}
    return dict(config)


@dataclass(frozen=True)
class TurnFormat:
    """`data.chat_prompt_tokens`, as Nemotron and SteerLM models have it."""

    tokenizer: Tokenizer
    system_turn_start: str
    turn_start: str
    label_start: str
    end_of_name: str
    end_of_turn: str

    @property
    def answer_ends(self) -> list[str]:
        """The model ends its answer by starting another turn, or labels."""
        return [before + start for start in (self.turn_start, self.label_start) for before in (self.end_of_turn, "")]

    def render(self, conversation: Conversation) -> str:
        _refuse_variables(conversation)
        system = next((message["content"] for message in conversation.messages if message["role"] == "system"), "")
        turns = [f"{self.system_turn_start}System{self.end_of_name}{system}"]
        turns += (
            f"{self.turn_start}{message['role'].capitalize()}{self.end_of_name}{message['content']}"
            for message in conversation.messages
            if message["role"] != "system"
        )
        if conversation.add_generation_prompt:
            turns.append(f"{self.turn_start}Assistant{self.end_of_name}")
        elif not conversation.continue_final_message:
            turns.append("")
        return self.end_of_turn.join(turns)

    def encode(self, conversation: Conversation) -> list[int]:
        """Markers in a message are not escaped, because SteerLM's clients send their labels that way."""
        return self.tokenizer.encode(self.render(conversation))


@dataclass(frozen=True)
class RoleFormat:
    """`tokenizer.chat_template`: a pattern for each role, with `{_content_}` and ids such as `{_eos_}`."""

    tokenizer: Tokenizer
    prefix: str
    patterns: Mapping[str, str]

    def render(self, conversation: Conversation) -> str:
        return self.tokenizer.decode(self.encode(conversation), special_tokens=True)

    def encode(self, conversation: Conversation) -> list[int]:
        _refuse_variables(conversation)
        parts: list[str | int] = []
        for message in conversation.messages:
            pattern = self._pattern(message["role"])
            if conversation.continue_final_message and message is conversation.messages[-1]:
                pattern = "".join(pattern.partition("{_content_}")[:2])
            parts += self._parts(pattern, message["content"])
        return self._ids([*self._parts(self.prefix, "")]) + self._ids(parts)

    def _pattern(self, role: str) -> str:
        """Configs write `User` where OpenAI's clients must write `user`."""
        if name := next((name for name in (role, role.capitalize(), role.lower()) if name in self.patterns), None):
            return self.patterns[name]
        known = ", ".join(self.patterns)
        raise InvalidRequestError("messages", f"the chat template has no role {role[:40]!r}; it has {known}")

    def _parts(self, pattern: str, content: str) -> Iterator[str | int]:
        for n, part in enumerate(_PLACEHOLDER.split(pattern)):
            yield part if n % 2 == 0 else content if part == "content" else self._special_id(part)

    def _special_id(self, name: str) -> int:
        role = name.removesuffix("_id")
        id = self.tokenizer.bos_id if role == "bos" else getattr(self.tokenizer.source, f"{role}_token_id", None)
        if id is None:
            raise InvalidRequestError("messages", f"the chat template uses {{_{name}_}}, which the tokenizer lacks")
        return int(id)

    def _ids(self, parts: list[str | int]) -> list[int]:
        """All the text between two ids is encoded as one piece, even across messages."""
        ids, text = [], ""
        for part in parts:
            if isinstance(part, str):
                text += part
            else:
                ids += [*self._text_ids(text), part]
                text = ""
        return ids + self._text_ids(text)

    def _text_ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text) if text else []


def _refuse_variables(conversation: Conversation) -> None:
    if conversation.variables:
        raise InvalidRequestError("chat_template_kwargs", "NeMo's chat format takes no variables")
