"""What a row's columns, or an object's keys, stand for: the prompt, a request's fields, or values to pass through."""

import logging
import math
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from pydantic_core import from_json

from nemo_inference.errors import StartupError
from nemo_inference.jobs.lines import MalformedError, Problem
from nemo_inference.protocols.openai.batches.requests import JobRequest, Json
from nemo_inference.protocols.openai.leniency import NEVER_IGNORED
from nemo_inference.protocols.openai.schemas import NemoChatBody, NemoCompletionBody

log = logging.getLogger(__name__)

_SCHEMA = NemoChatBody.model_fields | NemoCompletionBody.model_fields
_OTHER_PROMPTS = "messages", "prompt_token_ids"
_FIELDS = _SCHEMA.keys() - {"user"} | {"custom_id", *_OTHER_PROMPTS}  # offline, `user` has no effect
_RESERVED = _FIELDS | NEVER_IGNORED | {"body"}
_TEXTS = "prompt", "custom_id", "model", "cache_salt", "guided_regex", "guided_grammar"
_MOST_COLUMNS = 4096
_NEAR = 0.82  # max_new_tokens is near max_tokens, and team is not near stream


class Columns:
    """In a table, a field's name may have any letter case, and spaces for its underscores."""

    def __init__(self, prompt: str | None, passed: Collection[str], is_table: bool, has_text_cells: bool) -> None:
        self._prompt, self._passed = prompt, passed
        self._is_table, self._has_text_cells = is_table, has_text_cells
        self._keys: dict[str, str] = {}  # for each column that has been seen, but for the prompt's
        self._found_prompt = False

    def has_prompt(self, names: Iterable[str]) -> bool:
        wanted = [self._prompt] if self._prompt else ["prompt", *_OTHER_PROMPTS]
        return not {*map(_folded, wanted)}.isdisjoint(map(_folded, names))

    def rename(self, row: Json) -> Json:
        """The row with the keys that a request has. A line of a batch file stays as it is."""
        prompt = self._prompt_column(row)
        if "body" in row and not (prompt or self._prompt or self._is_table or "messages" in row):
            self._found_prompt = True
            return row
        if not prompt and (self._prompt or not self.has_prompt(row)):
            wanted = self._prompt or "prompt"
            raise _unclear(f"there is no column {wanted!r:.60}", row, self._is_table or not self._found_prompt)
        renamed, self._found_prompt = {}, True
        for name, value in row.items():
            key = "prompt" if name == prompt else self._key(name)
            if key in renamed:
                raise MalformedError(Problem("invalid_request", f"two of its columns stand for {key!r:.60}"))
            if not (self._is_table and key in _FIELDS):
                renamed[key] = value
            elif value is not None and not (isinstance(value, str) and not value.strip()):
                renamed[key] = _from_cell(key, value) if self._has_text_cells else value
        if renamed.keys().isdisjoint(["prompt", *_OTHER_PROMPTS]):
            raise MalformedError(Problem("invalid_request", "its prompt is empty"))
        return renamed

    @property
    def passed(self) -> list[str]:
        """The keys that pass through to the results, in the order in which they were first seen."""
        return [key for key in self._keys.values() if _passes(key)]

    def report(self) -> None:
        """Says what the columns were taken for, once all have been seen."""
        if absent := [name for name in self._passed if name not in self._keys]:
            raise StartupError(f"--pass-through: the input has no column {absent[0]!r}, beside its prompt")
        if self._is_table and (fields := [name for name, key in self._keys.items() if key in _FIELDS]):
            log.info("these columns set request fields: %s", ", ".join(fields))
        for name, key in self._keys.items():
            is_chance = _passes(key) and name not in self._passed and key == name
            if is_chance and (near := get_close_matches(_folded(name), _FIELDS, 1, _NEAR)):
                log.warning("%.60r is not a request field, and only passes through; is %s meant?", name, near[0])

    def _prompt_column(self, row: Json) -> str | None:
        if (wanted := self._prompt or "prompt") in row and (self._prompt or not self._is_table):
            return wanted
        if len(found := [name for name in row if _folded(name) == _folded(wanted)]) > 1:
            raise _unclear(f"more than one column could be {wanted!r:.60}", row, self._is_table)
        return found[0] if found else None

    def _key(self, name: str) -> str:
        if name not in self._keys:
            if len(self._keys) == _MOST_COLUMNS:
                raise StartupError(f"the input has more than {_MOST_COLUMNS} columns")
            key = _folded(name) if self._is_table else name
            is_displaced = self._prompt and key in ("prompt", *_OTHER_PROMPTS)
            if name in self._passed or is_displaced or key == "body":
                self._keys[name] = f"input_{name}" if name in _RESERVED else name
            else:
                self._keys[name] = key if key in _FIELDS else name
        return self._keys[name]


class UnclearPromptError(Exception):
    """The input as a whole has no column of prompts, or several."""


def _unclear(cause: str, names: Iterable[str], of_every_row: bool) -> Exception:
    listed = ", ".join(f"{name!r:.40}" for name in list(names)[:50])
    message = f"{cause}; name the prompts' column with --prompt-column. The columns are {listed}"
    return UnclearPromptError(message) if of_every_row else MalformedError(Problem("invalid_request", message))


def split(request: JobRequest) -> tuple[JobRequest, Json]:
    """The request with only its fields, and the values that pass through. pandas writes 8 as 8.0, and null as NaN."""
    passed = {key: value for key, value in request.body.items() if request.is_plain and _passes(key)}
    body = {key: _whole(value) for key, value in request.body.items() if key not in passed}
    return request._replace(body=body), passed


def _passes(key: str) -> bool:
    return key not in _RESERVED


def _whole(value: object) -> object:
    if isinstance(value, float):
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    return value


def _folded(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _from_cell(field: str, cell: str) -> Any:
    """A cell that is not what its field takes stays a text, which the request's schema then refuses."""
    text = cell.strip()
    if field in _TEXTS or (field == "stop" and not text.startswith('["')):
        return cell
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    is_fraction = field in _SCHEMA and _SCHEMA[field].annotation is float
    if not is_fraction and re.fullmatch(r"\d{1,3}[.,]\d{3}", text):  # 1.000 may be one or a thousand
        return cell
    for parse in int, lambda it: float(it.replace(",", ".")), from_json:
        with suppress(ValueError):
            return parse(text)
    return cell
