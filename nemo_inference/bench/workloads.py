"""The requests of each workload, and when they are sent."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import accumulate, cycle
from typing import NamedTuple

from nemo_inference.bench.prompts import CHAT_PROMPTS

SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 0, "min_p": 0.0}  # llama.cpp would default the last two to on
GREEDY = {"temperature": 0}
LONG_PROMPT = 2000
USUAL_IDS = range(100, 30_000)  # ordinary tokens in nearly every vocabulary

_SHARED_TOKENS = 512
_PASSAGE = (
    "The ferry leaves the north pier at six, when the tide allows, and calls at three islands before noon. "
    "Its cargo is mostly flour, lamp oil, fence wire and letters, with a crate of hens on market days. "
    "At the first island a boy waits with a handcart, because the road from the beach is too soft for a horse. "
    "The second has no harbour at all, so the mate rows the parcels ashore while the captain holds the boat against "
    "the wind. On the third stands a school with eleven pupils, whose teacher also keeps the weather records and "
    "sells stamps. Passengers may stay there for an hour, buy smoked fish, and climb to the ruined chapel. "
    "In winter the timetable is only a hope, and every household stores enough food for a month of storms."
)


class Workload(StrEnum):
    SINGLE = "single"
    MIXED = "mixed"
    PREFIX = "prefix"
    REPEAT = "repeat"
    LONG = "long"
    CHAT = "chat"


_CALLERS_AND_REQUESTS = {Workload.MIXED: (32, 64), Workload.PREFIX: (16, 48), Workload.CHAT: (1, len(CHAT_PROMPTS))}


class Request(NamedTuple):
    prompt: list[int] | str
    tokens: int
    sampling: Mapping[str, float] = SAMPLED
    is_chat: bool = False  # the prompt is a user's message, for the server's chat template
    model: str | None = None


@dataclass(frozen=True)
class Load:
    """A workload at one size. It has either callers or a rate."""

    workload: Workload
    requests: int
    callers: int | None = None
    rate: float | None = None  # requests a second
    prompt_tokens: int | None = None  # for `long`
    seed: int = 0
    temperature: float | None = None  # if not the workload's own

    @property
    def title(self) -> str:
        title = f"{self.workload} {self.prompt_tokens}" if self.prompt_tokens else str(self.workload)
        return title if self.temperature is None else f"{title} T={self.temperature:g}"

    @property
    def pressure(self) -> str:
        return f"{self.rate:g}/s" if self.rate else str(self.callers)

    @property
    def shared_tokens(self) -> int:
        """The length of the prefix that all the prompts share."""
        return _SHARED_TOKENS if self.workload == Workload.PREFIX else 0


def sized(
    workload: Workload,
    callers: int | None = None,
    rate: float | None = None,
    requests: int | None = None,
    prompt_tokens: int | None = None,
    seed: int = 0,
    half: bool = False,
) -> Load:
    """Fills in what is not given. More callers than usual get more requests in proportion."""
    usual_callers, usual_requests = _CALLERS_AND_REQUESTS.get(workload, (1, 3))
    if half:
        usual_callers, usual_requests = max(1, usual_callers // 2), usual_requests // 2
    callers = None if rate else callers or min(usual_callers, requests or usual_callers)
    requests = requests or max(usual_requests, (callers or 0) * usual_requests // usual_callers)
    length = (prompt_tokens or LONG_PROMPT) if workload == Workload.LONG else None
    return Load(workload, requests, callers, rate, length, seed)


def mixed_lengths(sizes: random.Random) -> tuple[int, int]:
    """The lengths of a prompt and its answer."""
    return sizes.randint(16, 192), sizes.choice([16, 32, 32, 64, 64, 128, 256])


def make_requests(load: Load, ids: range = USUAL_IDS, reuse_prompts: bool = False) -> list[Request]:
    """The seed fixes the lengths. Random words are new each time, or a prefix cache would have them already."""
    sizes, words = random.Random(load.seed), random.Random(load.seed if reuse_prompts else None)
    shared = words.choices(ids, k=load.shared_tokens)
    messages = cycle(CHAT_PROMPTS)

    def drawn(length: int, tokens: int) -> Request:
        return Request(shared + words.choices(ids, k=length), tokens)

    makers: dict[Workload, Callable[[], Request]] = {
        Workload.SINGLE: lambda: drawn(32, 128),
        Workload.MIXED: lambda: drawn(*mixed_lengths(sizes)),
        Workload.PREFIX: lambda: drawn(16, 32),
        Workload.REPEAT: lambda: Request(_to_be_copied(words.randrange(10**9)), 128, GREEDY),
        Workload.LONG: lambda: drawn(load.prompt_tokens or LONG_PROMPT, 16),
        Workload.CHAT: lambda: Request(next(messages), 128, GREEDY, is_chat=True),
    }
    requests = [makers[load.workload]() for _ in range(load.requests)]
    if load.temperature is None:
        return requests
    sampling = SAMPLED | {"temperature": load.temperature} if load.temperature else GREEDY
    return [request._replace(sampling=sampling) for request in requests]


def _to_be_copied(number: int) -> str:
    """A prompt that needs no chat template: it begins the copy, and a model continues it."""
    return f"{number:09}\n\nThe text:\n{_PASSAGE}\n\nThe same text again, word for word:\n{_PASSAGE.partition(',')[0]}"


def arrivals(count: int, rate: float, seed: int) -> list[float]:
    """A Poisson process, in seconds from its first arrival."""
    gaps = random.Random(f"arrivals {seed}")
    return list(accumulate((gaps.expovariate(rate) for _ in range(count - 1)), initial=0.0))
