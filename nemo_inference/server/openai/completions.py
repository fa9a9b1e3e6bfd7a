"""`/v1/completions`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from nemo_inference.engine.text import TextRules, TextStream
from nemo_inference.errors import InvalidRequestError
from nemo_inference.query import Finish, Scoring
from nemo_inference.server.openai.choices import Token, alternative_text
from nemo_inference.server.openai.constraints import output_constraint
from nemo_inference.server.openai.generation import Generation, Json
from nemo_inference.server.openai.schemas import CompletionBody
from nemo_inference.server.service import Prompt, Service
from nemo_inference.tokenization.tokenizer import Tokenizer


def read(service: Service, body: CompletionBody) -> Generation:
    candidates = body.best_of or body.n
    if candidates < body.n:
        raise InvalidRequestError("best_of", f"it must be at least n, which is {body.n}")
    if candidates > body.n and body.stream:
        raise InvalidRequestError("best_of", "candidates are ranked at the end, so they cannot be streamed")
    count = len(body.prompt) if _is_several(body.prompt) else 1
    service.check_count("best_of" if candidates > body.n else "n" if body.n > 1 else "prompt", count * candidates)
    prompts = _prompts(body.prompt)
    ids = [
        service.encode(field, prompt, add_special_tokens=body.add_special_tokens)
        for field, prompt in service.while_awaited(prompts.items())
    ]
    echoes = None
    if body.echo:
        echoes = [_echo(service.tokenizer, prompt, body) for prompt in service.while_awaited(prompts.values())]
    scored = body.logprobs is not None or candidates > body.n
    return Generation(
        id_prefix="cmpl-",
        object="text_completion",
        writer=lambda: _Writer(service.tokenizer, body.logprobs is not None),
        prompts=ids,
        max_tokens=body.max_tokens,
        candidates=candidates,
        scoring=Scoring(prompt=body.echo, top=body.logprobs or 0) if scored else None,
        constraint=output_constraint(body),
        echoes=echoes,
    )


def _is_several(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)


def _prompts(prompt: Any) -> dict[str, Prompt]:
    """By the name that an error gives each."""
    return {f"prompt[{n}]": one for n, one in enumerate(prompt)} if _is_several(prompt) else {"prompt": prompt}


def _echo(tokenizer: Tokenizer, prompt: Prompt, body: CompletionBody) -> Sequence[str]:
    if isinstance(prompt, str):  # exactly as it came, whatever tokenising would normalise
        return tokenizer.split(prompt, body.add_special_tokens)
    text = TextStream(TextRules(tokenizer.visible_bytes, drops_leading_space=tokenizer.adds_leading_space))
    return [part for count, id in enumerate(prompt, 1) for part in text.add(id, final=count == len(prompt))]


class _Writer:
    def __init__(self, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._tokenizer = tokenizer
        self._with_logprobs = with_logprobs
        self._offset = 0

    def whole(self, tokens: list[Token], finish: Finish | None) -> Json:
        logprobs = self._logprobs(tokens) if self._with_logprobs else None
        return {"text": "".join(token.text for token in tokens), "logprobs": logprobs, "finish_reason": finish}

    def chunks(self, tokens: list[Token], finish: Finish | None) -> list[Json]:
        return [self.whole(tokens, finish)] if tokens or finish else []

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
            text = token.text if id == token.id else alternative_text(self._tokenizer.visible_bytes, id)
            top[f"token_id:{id}" if id != token.id and (text in top or text == token.text) else text] = logprob
        return top
