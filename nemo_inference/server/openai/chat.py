"""`/v1/chat/completions`."""

import secrets
import string
from collections.abc import Collection

from nemo_inference.errors import InvalidRequestError
from nemo_inference.query import Finish, Scoring
from nemo_inference.server.nemo.chat import TurnFormat
from nemo_inference.server.openai.choices import Token, alternative_text
from nemo_inference.server.openai.constraints import output_constraint
from nemo_inference.server.openai.conversations import Conversations, characters
from nemo_inference.server.openai.generation import Generation, Json
from nemo_inference.server.openai.image_parts import uploads_in, with_images
from nemo_inference.server.openai.schemas import ChatBody
from nemo_inference.server.openai.tool_calls import CallPart, CallReader
from nemo_inference.server.openai.tool_grammars import callable_functions, with_tools
from nemo_inference.server.service import Service
from nemo_inference.tokenization.tokenizer import Tokenizer


def read(service: Service, conversations: Conversations, body: ChatBody) -> Generation:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequestError("top_logprobs", "it needs logprobs to be true")
    if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
        raise InvalidRequestError("max_tokens", "it differs from max_completion_tokens; give one of them")
    service.check_count("n", body.n)
    functions, answer = callable_functions(body), output_constraint(body)
    names = {function.name for function in functions}
    uploads = uploads_in(service, body)
    conversation = conversations.translate(body, offer_tools=bool(functions))
    service.check_conversation("messages", service.chat_template, conversation, characters(conversation))
    turns = service.chat_template if isinstance(service.chat_template, TurnFormat) else None
    starts_a_text = not (turns or answer or body.continue_final_message)  # NeMo decoded a turn with its prompt
    ids, images = with_images(service, conversations.encode(conversation), uploads)
    return Generation(
        id_prefix="chatcmpl-",
        object="chat.completion.chunk" if body.stream else "chat.completion",
        writer=lambda: _Writer(service.tokenizer, body.logprobs, names),
        prompts=[service.encode("messages", ids)],
        max_tokens=body.max_completion_tokens or body.max_tokens or service.longest_prompt,
        candidates=body.n,
        scoring=Scoring(top=body.top_logprobs) if body.logprobs else None,
        constraint=with_tools(body, functions, answer, service.tokenizer),
        drops_leading_space=service.tokenizer.adds_leading_space and starts_a_text,
        answer_ends=turns.answer_ends if turns and not body.ignore_eos else (),
        images=images,
    )


class _Writer:
    def __init__(self, tokenizer: Tokenizer, with_logprobs: bool, functions: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._with_logprobs = with_logprobs
        self._reader = CallReader(functions) if functions else None
        self._started = False

    def whole(self, tokens: list[Token], finish: Finish | None) -> Json:
        content, calls = self._read(tokens, finish)
        message: Json = {"role": "assistant", "content": (content or None) if calls else content, "refusal": None}
        if calls:
            message["tool_calls"] = list(calls.values())
        return {"message": message, "logprobs": self._logprobs(tokens), "finish_reason": self._reason(finish)}

    def chunks(self, tokens: list[Token], finish: Finish | None) -> list[Json]:
        content, calls = self._read(tokens, finish)
        delta: Json = {"content": content} if content else {}
        if calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        chunks = [] if self._started else [_chunk({"role": "assistant", "content": None if self._reader else ""})]
        self._started = True
        if delta or (tokens and self._with_logprobs):
            chunks.append(_chunk(delta, self._logprobs(tokens)))
        return [*chunks, _chunk({}, reason=self._reason(finish))] if finish else chunks

    def _read(self, tokens: list[Token], finish: Finish | None) -> tuple[str, dict[int, Json]]:
        """The content of these tokens, and what they add to each call."""
        if not self._reader:
            return "".join(token.text for token in tokens), {}
        parts = [part for token in tokens for part in self._reader.add(token.text, final=False)]
        parts += self._reader.add("", final=finish is not None)
        calls: dict[int, Json] = {}
        for part in parts:
            if isinstance(part, CallPart):
                call = calls.setdefault(
                    part.call, _new_call(part.name) if part.name else {"function": {"arguments": ""}}
                )
                call["function"]["arguments"] += part.arguments
        return "".join(part for part in parts if isinstance(part, str)), calls

    def _reason(self, finish: Finish | None) -> Finish | str | None:
        return "tool_calls" if finish is Finish.STOP and self._reader and self._reader.has_whole_calls else finish

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        if not self._with_logprobs:
            return None
        content = [
            self._entry(token, token.id, token.logprob)
            | {"top_logprobs": [self._entry(token, id, logprob) for id, logprob in token.top.items()]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: Token, id: int, logprob: float | None) -> Json:
        if id == token.id:
            return {"token": token.text, "logprob": logprob, "bytes": list(token.text.encode())}
        text = alternative_text(self._tokenizer.visible_bytes, id)
        return {"token": text, "logprob": logprob, "bytes": list(self._tokenizer.visible_bytes(id))}


def _chunk(delta: Json, logprobs: Json | None = None, reason: Finish | str | None = None) -> Json:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": reason}


def _new_call(name: str) -> Json:
    # Nine letters and digits, because Mistral's template refuses any other id.
    id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}
