"""`/v1/completions`."""

from functools import partial
from itertools import accumulate
from typing import Any

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.events import Event, Token, finish_of, new_ids_of, text_of, tokens_of
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.request import GenerationRequest
from nemo_inference.protocols.openai.generation import Json, ReplyWriter, alternative_text, common_request
from nemo_inference.protocols.openai.schemas import CompletionBody
from nemo_inference.query import Scoring
from nemo_inference.tokenization.tokenizer import Tokenizer


def translate(frontend: Frontend, body: CompletionBody) -> tuple[GenerationRequest, ReplyWriter]:
    frontend.check_name(body.model)
    candidates = body.best_of or body.n
    if candidates < body.n:
        raise InvalidRequestError("best_of", f"it must be at least n, which is {body.n}")
    if candidates > body.n and body.stream:
        raise InvalidRequestError("best_of", "candidates are ranked at the end, so they cannot be streamed")
    prompt: Any = body.prompt
    is_several = isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)
    scored = body.logprobs is not None or candidates > body.n
    request = common_request(body)(
        prompts=prompt if is_several else [prompt],
        prompt_field=lambda index: f"prompt[{index}]" if is_several else "prompt",
        count_field="best_of" if candidates > body.n else "n" if body.n > 1 else "prompt",
        max_tokens=body.max_tokens,
        best_of=candidates,
        scoring=Scoring(prompt=body.echo, top=body.logprobs or 0) if scored else None,
        add_special_tokens=body.add_special_tokens,
        echo=body.echo,
    )
    writer = partial(_TextWriter, frontend.tokenizer, body.logprobs is not None, body.return_token_ids)
    return request, ReplyWriter(frontend, body, "cmpl-", "text_completion", writer)


class _TextWriter:
    def __init__(self, tokenizer: Tokenizer, with_logprobs: bool, with_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._with_logprobs, self._with_ids = with_logprobs, with_ids
        self._offset = 0

    def whole(self, events: list[Event]) -> Json:
        logprobs, finish = self._logprobs(tokens_of(events)) if self._with_logprobs else None, finish_of(events)
        choice = {"text": text_of(events), "logprobs": logprobs, "finish_reason": finish and finish.reason.value}
        return choice | {"token_ids": new_ids_of(events)} if self._with_ids else choice

    def chunks(self, events: list[Event]) -> list[Json]:
        return [self.whole(events)] if events else []

    def _logprobs(self, tokens: list[Token]) -> Json:
        *offsets, self._offset = accumulate((len(token.text) for token in tokens), initial=self._offset)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, float] | None:
        """The likeliest tokens and the chosen one. Two with one text must not hide each other."""
        if token.logprob is None:
            return None
        top: dict[str, float] = {}
        for id, logprob in (token.top | {token.id: token.logprob}).items():
            text = token.text if id == token.id else alternative_text(self._tokenizer.visible_bytes(id))
            top[f"token_id:{id}" if id != token.id and (text in top or text == token.text) else text] = logprob
        return top
