"""A file that is one JSON array of prompts, read an item at a time."""

import codecs
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ijson

from nemo_inference.jobs.lines import Line, MalformedError, Problem


def is_array(file: io.BufferedReader) -> bool:
    """A list of token ids or of messages does not count: it is one prompt, and a line of JSON Lines."""
    first, start = None, b""
    with suppress(ijson.JSONError, UnicodeError):
        if (start := next(_as_utf8(file), b"").lstrip()).startswith(b"["):
            first = next(_items(file), None)
    file.seek(0)
    if first is None:  # an indented one counts even if it is broken, so that the damage is reported
        return start.partition(b"\n")[0].strip() == b"["
    return isinstance(first, str | list) or (isinstance(first, dict) and not {"role", "content"} <= first.keys())


def read_array(file: io.BufferedReader) -> Iterator[Line]:
    number = 1
    with file:
        try:
            for item in _items(file):
                yield Line(number, json.dumps(item, default=float))
                number += 1
        except UnicodeError:
            raise MalformedError(Problem("invalid_encoding", "it is not UTF-8; save the file as UTF-8")) from None
        except (ijson.JSONError, RecursionError) as error:
            cause = str(error).partition("\n")[0][:100]
            raise MalformedError(Problem("invalid_json", f"it is not valid JSON ({cause})", number)) from None


def _items(file: io.BufferedReader) -> Iterator[Any]:
    items: Iterator[Any] = ijson.items(ijson.from_iter(_as_utf8(file)), "item")
    return items


def _as_utf8(file: io.BufferedReader) -> Iterator[bytes]:
    """From its start."""
    file.seek(0)
    chunks = iter(lambda: file.read(1 << 16), b"")
    return map(str.encode, codecs.iterdecode(chunks, json.detect_encoding(file.peek(4)[:4])))
