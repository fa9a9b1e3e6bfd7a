"""Prompts to token ids, with the checks that they fit the model and the KV cache."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from nemo_inference.architecture import Architecture
from nemo_inference.engine.call import Caller
from nemo_inference.engine.loop import Engine
from nemo_inference.engine.text import TextRules, TextStream
from nemo_inference.errors import InvalidRequestError, PromptTooLongError
from nemo_inference.frontend.conversations import ToolTemplate, characters
from nemo_inference.frontend.images import Embed, Images, read_files
from nemo_inference.frontend.nemo_templates import Template, TurnFormat
from nemo_inference.frontend.reasoning import Phase
from nemo_inference.frontend.request import ChatPrompt, GenerationRequest, NemoChatPrompt, Reasoning
from nemo_inference.tokenization.chat import Conversation
from nemo_inference.tokenization.tokenizer import Tokenizer

_CUT_TOKENS = 1024  # far more than cutting a text can add to its count
_TOKENIZED_CHARACTERS = 1 << 20  # for `tokenize`, or the longest that a prompt can be, if that is more


class EncodedPrompt(NamedTuple):
    ids: list[int]
    echo: Sequence[str] = ()  # the text of each id, if the request asks for it
    embed_images: Embed = tuple  # slow, so it is called after every check
    drops_leading_space: bool = False  # of the answer
    answer_ends: Sequence[str] = ()  # stop strings that the chat format brings
    phase: Phase | None = None  # in which a chat's reply begins


@dataclass(frozen=True)
class PromptEncoder:
    architecture: Architecture
    tokenizer: Tokenizer
    chat: ToolTemplate
    nemo_chat: Template  # for a `NemoChatPrompt`
    images: Images | None  # if the model takes them
    longest_prompt: int
    now: datetime | None = None  # the time that chat templates see, if not the present

    @property
    def longest_text(self) -> int:
        """No text of more characters can be a prompt, so none needs to be tokenised to find out."""
        return self.longest_prompt * self.tokenizer.longest_piece

    def final_length(self, prompt: Sequence[int], max_tokens: int) -> int:
        """The length that a prompt and its output can reach."""
        return min(len(prompt) + max_tokens, self.longest_prompt + 1)

    def encode(self, request: GenerationRequest, index: int, caller: Caller, engine: Engine) -> EncodedPrompt:
        field, prompt = request.prompt_field(index), request.prompts[index]
        if isinstance(prompt, ChatPrompt):
            return self._encode_chat(field, prompt, request, caller, engine)
        if isinstance(prompt, NemoChatPrompt):
            return EncodedPrompt(self._checked(field, self._nemo_chat_ids(field, prompt)))
        prefix = [self.tokenizer.bos_id] if request.add_bos and self.tokenizer.bos_id is not None else []
        if request.add_bos and not prefix:
            raise InvalidRequestError("add_BOS", "this model's tokenizer has no BOS token")
        if isinstance(prompt, str) and request.truncate_prompt:
            self.check_tokenizable(field, len(prompt))
        elif isinstance(prompt, str):
            self._check_text(field, prompt)
        ids = self.tokenizer.encode(prompt, request.add_special_tokens) if isinstance(prompt, str) else prompt
        ids = self._checked(field, (prefix + ids)[kept := self._kept(request)])
        if not request.echo:
            return EncodedPrompt(ids)
        if isinstance(prompt, str):  # exactly as it came, whatever tokenising would normalise
            return EncodedPrompt(ids, self.tokenizer.split(prompt, request.add_special_tokens)[kept])
        return EncodedPrompt(ids, self._echo(ids))

    def tokenize(
        self, field: str, prompt: ChatPrompt, caller: Caller, engine: Engine, reasoning: Reasoning | None = None
    ) -> list[int]:
        """A conversation's ids, even if they are too many for the model."""
        files = read_files(self.images, field, prompt.images)
        conversation = self.chat.adapt(prompt.conversation, reasoning)
        self.check_tokenizable(field, characters(conversation))
        ids = self.chat.encode(conversation)
        return self.images.place(ids, files, caller, engine)[0] if self.images and files else ids

    def check_tokenizable(self, field: str, size: int) -> None:
        if size > (limit := max(_TOKENIZED_CHARACTERS, self.longest_text)):
            raise InvalidRequestError(field, f"its length is {size}; the limit is {limit}")

    def check_ids(self, field: str, ids: Iterable[int]) -> None:
        size = self.architecture.vocab_size
        if (outside := next((id for id in ids if not 0 <= id < size), None)) is not None:
            raise InvalidRequestError(field, f"the token id {outside} is outside the vocabulary, 0 to {size - 1}")

    def _encode_chat(
        self, field: str, prompt: ChatPrompt, request: GenerationRequest, caller: Caller, engine: Engine
    ) -> EncodedPrompt:
        files = read_files(self.images, field, prompt.images)
        conversation = self.chat.adapt(replace(prompt.conversation, now=self.now), request.reasoning)
        if not request.truncate_prompt:
            self._check_conversation(field, self.chat.template, conversation)
        elif files:
            raise InvalidRequestError("truncate_prompt_tokens", "it cannot be used together with images")
        else:
            self.check_tokenizable(field, characters(conversation))
        ids = self.chat.encode(conversation)[self._kept(request)]
        ids, embed = self.images.place(ids, files, caller, engine) if self.images and files else (ids, tuple)
        turns = self.chat.template if isinstance(self.chat.template, TurnFormat) else None
        # NeMo decoded a turn together with its prompt, and so kept the space.
        starts_a_text = not (turns or request.constraint or conversation.continue_final_message)
        ends = turns.answer_ends if turns and not request.ignore_eos else ()
        drops_space = self.tokenizer.adds_leading_space and starts_a_text
        return EncodedPrompt(
            self._checked(field, ids), (), embed, drops_space, ends, self.chat.phase(conversation, ids)
        )

    def _kept(self, request: GenerationRequest) -> slice:
        if (count := request.truncate_prompt) == -1:
            count = max(1, self.longest_prompt - (request.max_tokens or 0))
        return slice(-count, None) if count and request.truncation_side == "left" else slice(count)

    def _nemo_chat_ids(self, field: str, prompt: NemoChatPrompt) -> list[int]:
        conversation = Conversation(prompt.messages)
        self._check_conversation(field, self.nemo_chat, conversation)
        try:
            return self.nemo_chat.encode(conversation)
        except InvalidRequestError as error:
            raise InvalidRequestError(field, str(error).removeprefix(f"{error.field}: ")) from None

    def _echo(self, prompt: list[int]) -> list[str]:
        rules = TextRules(self.tokenizer.visible_bytes, drops_leading_space=self.tokenizer.adds_leading_space)
        text = TextStream(rules)
        return [part for count, id in enumerate(prompt, 1) for part in text.add(id, final=count == len(prompt))]

    def _checked(self, field: str, ids: list[int]) -> list[int]:
        if not ids:
            raise InvalidRequestError(field, "a prompt needs at least 1 token")
        if len(ids) > self.longest_prompt:
            raise self._too_long(field, f"{len(ids)} tokens")
        self.check_ids(field, ids)
        return ids

    @property
    def _usual_text(self) -> int:
        """Few texts of more characters can be a prompt."""
        return 6 * (self.longest_prompt + _CUT_TOKENS)

    def _check_text(self, field: str, text: str) -> None:
        """Refuses a text that is far too long after tokenising only as much of its start as proves that."""
        if len(text) > self.longest_text:
            raise self._too_long(field, f"{len(text)} characters")
        end = self._usual_text
        while 2 * end < len(text):
            if len(self.tokenizer.encode(text[:end])) > self.longest_prompt + _CUT_TOKENS:
                raise self._too_long(field, f"{len(text)} characters")
            end *= 2

    def _check_conversation(self, field: str, template: Template, conversation: Conversation) -> None:
        """A long one is rendered to be checked, because a template may leave much of it out."""
        if (size := characters(conversation)) > self.longest_text:
            raise self._too_long(field, f"{size} characters")
        if size > self._usual_text:
            try:
                text = template.render(conversation)
            except InvalidRequestError:  # encoding will report it, or work around it
                return
            self._check_text(field, text)

    def _too_long(self, field: str, size: str) -> InvalidRequestError:
        by_model = self.longest_prompt == self.architecture.context_length
        limit = "the model's context" if by_model else "the KV cache (--kv-cache-tokens)"
        problem = f"the prompt has {size}, but {limit} holds {self.longest_prompt} tokens"
        # Clients such as LiteLLM know an overflow by these words.
        return PromptTooLongError(field, f"{problem}; this model's maximum context length is {self.longest_prompt}")
