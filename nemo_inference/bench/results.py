"""The figures of a run, and the JSON file that keeps them."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import quantiles
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError

from nemo_inference.bench.workloads import Load
from nemo_inference.description import Description
from nemo_inference.errors import StartupError

_MOST_BYTES = 64 << 20  # some 30,000 runs


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Spread(_Record):
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        cuts = quantiles(values, n=100, method="inclusive") if len(values) > 1 else [values[0]] * 99
        return cls(p50=cuts[49], p90=cuts[89], p99=cuts[98], max=max(values))


class Limit(_Record):
    output_tokens_per_second: float
    share: float
    bytes_per_second: float
    multiply_adds_per_second: float
    matrix_multiply_adds: int
    attention_multiply_adds: int


class Run(_Record):
    server: str
    model: str
    engine: Description | None
    load: Load
    seconds: float
    driver_processor_seconds: float
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int
    output_tokens_per_second: PositiveFloat
    first_token_seconds: Spread
    next_token_seconds: Spread
    latency_seconds: Spread
    repeated_share: float | None
    limit: Limit | None


class _Results(_Record):
    version: Literal[1]
    runs: list[Run]


def to_json(runs: Iterable[Run]) -> str:
    return _Results(version=1, runs=list(runs)).model_dump_json(indent=2)


def read(path: Path) -> list[Run]:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it has more than {_MOST_BYTES} bytes")
        return _Results.model_validate(json.loads(data)).runs
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}" if first["loc"] else "it is not an object"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise StartupError(f"{path} does not hold results of this version of bench: {cause}")


def append(path: Path, runs: Iterable[Run]) -> None:
    """Replaces the file atomically. A file that holds anything but results is refused."""
    earlier = read(path) if path.exists() else []
    draft = (target := path.resolve()).with_name(f".{target.name}.{os.getpid()}")
    try:
        try:
            draft.write_text(to_json([*earlier, *runs]) + "\n", encoding="utf-8")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


def rounds(runs: Iterable[Run]) -> dict[tuple[str, Load], list[Run]]:
    """Groups runs by server and load. Servers of one name but another model or engine are numbered apart."""
    kinds: dict[str, list[object]] = {}
    groups: dict[tuple[str, Load], list[Run]] = {}
    for run in runs:
        if (kind := (run.model, run.engine)) not in (namesakes := kinds.setdefault(run.server, [])):
            namesakes.append(kind)
        number = namesakes.index(kind) + 1
        groups.setdefault((run.server + f" ({number})" * (number > 1), run.load), []).append(run)
    return groups
