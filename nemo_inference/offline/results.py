"""A result as the command writes it: a line of JSON, or rows of CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

import orjson
from pydantic_core import to_json

from nemo_inference.offline.prompts import to_line
from nemo_inference.protocols.openai.batches.requests import JobRequest, Json

_JSON_KEYS = "index", "text", "choices", "usage", "error", "token_ids"
_CSV_COLUMNS = "prompt", "text", "finish_reason", "prompt_tokens", "completion_tokens", "error", "details"
_IN_OWN_COLUMNS = "index", "text", "content", "finish_reason", "message", "role", "reasoning"
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # with the full-width forms
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


class JsonWriter:
    def __init__(self, passed: Sequence[str]) -> None:
        self._names = _free_names(passed, _JSON_KEYS)

    def line(self, request: JobRequest, response: Json, passed: Json) -> bytes:
        own = {self._names[key]: orjson.Fragment(_json(value)) for key, value in passed.items()}
        line = to_line(request, response)
        return orjson.dumps({"index": line["index"], **own, **line} if own else line) + b"\n"


class CsvWriter:
    """A row for each choice. The header is part of the first result, so the ledger holds all that the file does."""

    def __init__(self, passed: Sequence[str], has_ids: bool, is_a_file: bool) -> None:
        self._passed, self._has_ids = passed, has_ids
        names = _free_names(passed, ["index", *_CSV_COLUMNS]).values()
        header = ["index", *["custom_id"] * has_ids, *map(_as_text, names), *_CSV_COLUMNS]
        self._header = "\ufeff".encode() * is_a_file + _rows([header])  # Excel reads UTF-8 only after that mark

    def line(self, request: JobRequest, response: Json, passed: Json) -> bytes:
        body, usage = response["body"], response["body"].get("usage") or {}
        given = [*[request.custom_id] * self._has_ids, *map(passed.get, self._passed), _prompt(request.body)]
        figures = usage.get("prompt_tokens"), usage.get("completion_tokens"), body.get("error", {}).get("message")
        of_prompt = {name: body[name] for name in ("prompt_token_ids", "prompt_logprobs") if name in body}
        rows = []
        for choice in body.get("choices") or [{}]:
            parts = of_prompt | choice | choice.get("message", {})
            details = {name: it for name, it in parts.items() if it is not None and name not in _IN_OWN_COLUMNS}
            text = _as_text(parts.get("text") or parts.get("content") or "")
            rest = parts.get("finish_reason"), *figures, details or None
            rows.append([request.position, *map(_cell, given), text, *map(_cell, rest)])
        return self._header * (request.position == 0) + _rows(rows)


def _free_names(keys: Sequence[str], taken: Iterable[str]) -> dict[str, str]:
    """A column that has the name of one of the result's own gets a prefix."""
    names, own = {}, set(taken)
    for key in keys:
        names[key] = key
        while names[key] in own or (names[key] != key and names[key] in keys):
            names[key] = f"input_{names[key]}"
    return names


def _prompt(body: Json) -> Any:
    """A conversation of one message from the user is shown as its text."""
    match body.get("messages"):
        case [{"role": "user", "content": str(text)}]:
            return text
    return body.get("messages", body.get("prompt"))


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return value if _NUMBER.fullmatch(value) else _as_text(value)
    if isinstance(value, list | dict):
        return _json(value).decode()
    return None if value != value else value  # NaN


def _as_text(text: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does."""
    return f"'{text}" if _FORMULA.match(text) else text


def _json(value: object) -> bytes:
    """Not by orjson, which refuses an integer beyond 64 bits."""
    return to_json(value, inf_nan_mode="null")


def _rows(rows: Iterable[Sequence[object]]) -> bytes:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue().encode()
