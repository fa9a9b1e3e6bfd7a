"""Runners with no weights, and a wrapper that lets a test hold or break each step."""

import queue
import zlib
from collections import defaultdict
from itertools import product

import numpy as np

from nemo_inference.errors import FatalError
from nemo_inference.query import Output
from nemo_inference.step import BLOCK_TOKENS, NO_STATE
from tests.support.servers import PATIENCE


def next_token(tokens):
    """Mostly the fourth last again, so that draft tokens are often right."""
    hash = zlib.crc32(bytes(tokens))
    return tokens[-4] if hash % 7 and len(tokens) > 4 else hash % 50


def continuation(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def allowed_ids(grammar):
    [bits], [error] = grammar.masks([grammar])
    if error:
        raise error
    return np.unpackbits(bits, bitorder="little")


class HashRunner:
    """A model whose next token is a hash of all before it, which it must read back from a paged cache.
    Its cache groups have these `windows`. A recurrent state holds all the tokens before it.
    A position's log-probability is its number."""

    draft_budget, draft_model = 0, None

    def __init__(self, depth=1, windows=(0,)):
        self.depth, self.windows, self.states = depth, windows, {NO_STATE: []}
        self.cache = defaultdict(lambda: [None] * BLOCK_TOKENS)
        self.in_flight = []

    def submit(self, step):
        assert len(self.in_flight) < self.depth
        sampled = {output.ticket: output.token for outputs in self.in_flight for output in outputs}
        texts = [[*row.tokens, sampled[row.ticket]] if row.awaits_token else row.tokens for row in step]
        for row, tokens in zip(step, texts, strict=True):
            for group, position in product(range(len(self.windows)), range(row.start, row.stop)):
                self._block(row, group, position)[position % BLOCK_TOKENS] = tokens[position] + 256 * group
        self._recur(step, texts)
        parts = [(part, tokens) for row, tokens in zip(step, texts, strict=True) for part in row.expand_drafts()]
        self.in_flight.append([self._output(*part) for part in parts])

    def collect(self):
        return self.in_flight.pop(0)

    def _block(self, row, group, position):
        return self.cache[row.blocks[position // BLOCK_TOKENS * len(self.windows) + group]]

    def _recur(self, step, texts):
        """Rows run at once, so none may touch a slot that another writes."""
        rows = [(row, tokens) for row, tokens in zip(step, texts, strict=True) if row.state]
        written = [slot for row, _ in rows for slot in row.state[1:3] if slot != NO_STATE]
        assert len(set(written)) == len(written)
        for row, tokens in rows:
            source, target, snapshot, snapshot_at = row.state
            assert source == target or source not in written
            assert self.states[source] == tokens[: row.start]
            self.states[target] = tokens[: row.stop]
            if snapshot != NO_STATE:
                assert row.start < snapshot_at <= row.stop
                self.states[snapshot] = tokens[:snapshot_at]

    def _output(self, row, tokens):
        for group, window in enumerate(self.windows):
            first = max(0, row.start + 1 - window) if window else 0
            cached = [
                it
                for at in range(first - first % BLOCK_TOKENS, row.stop, BLOCK_TOKENS)
                for it in self._block(row, group, at)
            ]
            seen = cached[first % BLOCK_TOKENS :][: row.stop - first]
            assert seen == [token + 256 * group for token in tokens[first : row.stop]]
        scored = list(range(row.stop - row.logits, row.stop)) if row.query.scoring else []
        return Output(row.ticket, next_token(tokens[: row.stop]) if row.samples else None, scored)


class Wrapper:
    def __getattr__(self, name):
        return getattr(self._runner, name)


class Gate(Wrapper):
    """Holds each step between `submit` and `collect`, until the test lets it go."""

    def __init__(self, runner):
        self._runner = runner
        self._held = queue.SimpleQueue()
        self._verdicts = queue.SimpleQueue()
        self._open = False

    def submit(self, step):
        self._runner.submit(step)
        self._held.put(step)

    def collect(self):
        error = None if self._open else self._verdicts.get(timeout=PATIENCE)
        outputs = self._runner.collect()
        if error:
            raise error
        return outputs

    def held(self):
        """Wait for the next step."""
        return self._held.get(timeout=PATIENCE)

    def release(self, error=None):
        self._verdicts.put(error)

    def open(self, error=None):
        self._open = True
        self.release(error)


class Faulty(Wrapper):
    """Fails the steps for which `fault` gives an error, after they have written to the cache."""

    def __init__(self, runner, fault):
        self._runner, self._fault = runner, fault
        self._errors = []

    def submit(self, step):
        try:
            self._runner.submit(step)
        except AssertionError as error:  # the engine must not take it for a failed step, and retry
            raise FatalError("the runner found a wrong cache") from error
        self._errors.append(self._fault(step))

    def collect(self):
        outputs = self._runner.collect()
        if error := self._errors.pop(0):
            raise error
        return outputs


class Scripted(Wrapper):
    """Makes the model say `script`, a list of ids, and then EOS, as far as a grammar lets it."""

    draft_budget = 0

    def __init__(self, runner):
        self._runner = runner
        self.script = []

    def submit(self, step):
        self._step = step
        self._runner.submit(step)

    def collect(self):
        outputs = self._runner.collect()
        for row, output in zip(self._step, outputs, strict=True):
            self.prompt, done = row.query.prompt, row.tokens[len(row.query.prompt) :]
            if output.token is not None and done == self.script[: len(done)]:
                wanted = [*self.script, 2][len(done)]
                if not row.query.grammar or allowed_ids(row.query.grammar)[wanted]:
                    output.token = wanted
        return outputs
