"""A reply as blocks of reasoning, text and tool calls, which the Responses and Messages APIs both stream."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

import orjson

from nemo_inference.frontend.events import Event, ReasoningEvent, TextEvent, ToolCallEvent, finish_of

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class OutputBlock:
    index: int
    kind: BlockKind
    name: str | None = None  # these two of a call
    call_id: str | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockChange(NamedTuple):
    step: Literal["start", "delta", "stop"]
    block: OutputBlock
    delta: str = ""


class BlockReader:
    def __init__(self) -> None:
        self.blocks: list[OutputBlock] = []
        self._open: tuple[BlockKind, int] | None = None

    def add(self, events: list[Event]) -> Iterator[BlockChange]:
        """A block holds only the text of the changes yielded so far."""
        pieces = [it for it in events if isinstance(it, TextEvent | ReasoningEvent | ToolCallEvent)]
        for key, group in groupby(pieces, _key):
            run = list(group)
            if key != self._open:
                yield from self._stop()
                call = (run[0].name, run[0].id) if isinstance(run[0], ToolCallEvent) else (None, None)
                self.blocks.append(OutputBlock(len(self.blocks), key[0], *call))
                self._open = key
                yield BlockChange("start", self.blocks[-1])
            if delta := "".join([it.arguments if isinstance(it, ToolCallEvent) else it.text for it in run]):
                self.blocks[-1].pieces.append(delta)
                yield BlockChange("delta", self.blocks[-1], delta)
        if finish_of(events):
            yield from self._stop()

    def _stop(self) -> Iterator[BlockChange]:
        if self._open:
            self._open = None
            yield BlockChange("stop", self.blocks[-1])


def _key(event: TextEvent | ReasoningEvent | ToolCallEvent) -> tuple[BlockKind, int]:
    if isinstance(event, ToolCallEvent):
        return "call", event.call
    return "reasoning" if isinstance(event, ReasoningEvent) else "text", 0


def named_sse(event: dict[str, Any]) -> bytes:
    """A server-sent event that is named after its `type`."""
    return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), orjson.dumps(event))
