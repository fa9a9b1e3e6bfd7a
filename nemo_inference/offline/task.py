"""What `nemo-inference generate` is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any


class InputFormat(StrEnum):
    AUTO = "auto"
    TEXT = "text"
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    TSV = "tsv"
    PARQUET = "parquet"


class OutputFormat(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"


@dataclass(frozen=True)
class Task:
    prompts: Sequence[str] = ()
    input: Path | None = None  # with neither, standard input
    output: Path | None = None  # or standard output
    format: InputFormat = InputFormat.AUTO
    chat: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict)  # for the requests that lack them
    seed: int | None = None
    prompt_column: str | None = None
    pass_through: Sequence[str] = ()  # columns that are not request fields, whatever their names
    output_format: OutputFormat = OutputFormat.JSONL
