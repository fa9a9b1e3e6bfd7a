"""Structured output: llguidance says which tokens a Lark grammar allows next."""

import json
import logging
import re
import subprocess
import sys
import threading
from collections.abc import Collection, Sequence
from functools import cache, lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from nemo_inference.errors import InvalidRequestError, QueryError
from nemo_inference.host import usable_cores

log = logging.getLogger(__name__)

# An optional property takes four items of the parser's row. A verbose error quotes the output so far.
_LIMITS = LLParserLimits(max_items_in_row=1 << 15, step_max_items=1 << 18, verbose_errors=False)
# Forcing would tokenise a literal such as "</s>" as the special token, which is no text.
_OPTIONS = '%llguidance {"no_forcing": true}\n'

COMPILE_SECONDS = 10
_TRIAL_ABOVE_CHARACTERS = 4096
_MASK_THREADS = 8  # at most; other ranks may share the cores
_TRIALS = threading.Semaphore(2)  # trial compilations at once; each takes a core
# The trial has half the stack of the server's threads, so a grammar that passes it is safe in them.
_TRIAL = """
import resource, sys, threading, llguidance
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(4 << 20)
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()
"""


class Grammar:
    """One query's state in a grammar. `field` is the request's field that asked for it, for errors."""

    def __init__(self, field: str, matcher: LLMatcher, vocab_size: int) -> None:
        self._field, self._matcher, self._vocab_size = field, matcher, vocab_size

    def fork(self) -> "Grammar":
        return Grammar(self._field, self._matcher.deep_copy(), self._vocab_size)

    @classmethod
    def masks(cls, filters: Sequence["Grammar"]) -> tuple[NDArray[np.uint8], list[QueryError | None]]:
        """The engine's `TokenFilter`. llguidance fills the rows in parallel."""
        words = allocate_token_bitmask(len(filters), filters[0]._vocab_size)
        fill_next_token_bitmask_par(_executor(), [(it._matcher, row) for row, it in enumerate(filters)], words)
        return words.view(np.uint8), [it.error() for it in filters]

    def error(self) -> QueryError | None:
        """After an error, its mask would let the query end as if all were well."""
        if not self._matcher.is_error():
            return None
        return InvalidRequestError(self._field, f"it cannot be enforced: {_cause(self._matcher.get_error())}")

    def is_complete(self, tokens: Sequence[int]) -> bool:
        """The engine's `StopRule`, which also moves the grammar on."""
        return self._matcher.consume_token(tokens[-1]) and self._matcher.is_stopped()


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, eos_ids: Collection[int], tries_first: bool = True) -> None:
        """Done at start-up, because indexing the vocabulary holds the GIL for up to a second.

        Only grammars that another compiler has taken may be compiled without `tries_first`.
        """
        self._tokenizer, self._tries_first = None, tries_first
        if eos_ids:
            try:
                self._tokenizer = LLTokenizer(_with_markers_as_text(tokenizer_json), eos_token=sorted(eos_ids))
            except ValueError as error:
                log.warning("structured output is off, because llguidance cannot read the tokenizer: %s", error)

    def compile(self, field: str, lark: str) -> Grammar:
        """Runs in the caller's thread, without the GIL."""
        if self._tokenizer is None:
            raise InvalidRequestError(field, "it needs a byte-level or SentencePiece tokenizer with an EOS token")
        source = LLMatcher.grammar_from_lark(_OPTIONS + lark)
        try:
            if self._tries_first and len(lark) > _TRIAL_ABOVE_CHARACTERS and _crashes(source):
                raise InvalidRequestError(field, "it is nested too deeply to compile")
        except subprocess.TimeoutExpired:
            raise InvalidRequestError(field, f"it takes more than {COMPILE_SECONDS} seconds to compile") from None
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # finds a bad grammar now, and does the costly first step here
        grammar = Grammar(field, matcher, self._tokenizer.vocab_size)
        if error := grammar.error():
            raise error
        return grammar


@cache
def _executor() -> LLExecutor:
    return LLExecutor(min(_MASK_THREADS, usable_cores()))


@lru_cache(32)
def _crashes(source: str) -> bool:
    """Compile in a process of its own first. A long chain of references overflows llguidance's stack,
    which would end the server, and nothing can interrupt a compilation that goes on for minutes.
    A time-out may be due to the machine's load, so it is raised, and thus not cached."""
    with _TRIALS:
        command = [sys.executable, "-X", "utf8", "-c", _TRIAL]
        done = subprocess.run(command, input=source.encode(), capture_output=True, timeout=COMPILE_SECONDS)
    return done.returncode < 0


def _with_markers_as_text(tokenizer_json: str) -> str:
    """llguidance takes every added token like <think> or <tool_call> for a special one, which no text
    matches. Those that are not special become ordinary entries of the vocabulary."""
    tokenizer = json.loads(tokenizer_json)
    vocabulary, added = tokenizer["model"].get("vocab"), tokenizer["added_tokens"]
    markers = [token for token in added if not token["special"] and re.fullmatch("<[!-~]*>", token["content"])]
    if not markers or not isinstance(vocabulary, dict):
        return tokenizer_json
    vocabulary.update({token["content"]: token["id"] for token in added})  # all, so that no id moves
    tokenizer["added_tokens"] = [token for token in added if token not in markers]
    return json.dumps(tokenizer)


def _cause(error: str) -> str:
    """Without the place in, and the quotation from, a Lark text that the caller did not write."""
    cause = re.split(r"\n +\d+ \||\n<non-verbose|\n +0: ", re.sub(r"^at \d+\(\d+\): ", "", error))[0]
    return " ".join(cause.split())[:500]
