"""`nemo-inference generate`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic_core import from_json

from nemo_inference.cli.options import SHARED, with_settings
from nemo_inference.cluster import launcher
from nemo_inference.environment import LOG_OPTIONS, warn_of_unread
from nemo_inference.frontend.startup import enter_rank
from nemo_inference.offline.task import InputFormat, OutputFormat, Task
from nemo_inference.settings import Settings

log = logging.getLogger(__name__)

_SOME_FAILED = 3


def _of_prompts(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="For prompts that do not set their own")


@with_settings
def generate(
    settings: Settings,
    prompts: Annotated[
        list[str] | None, typer.Argument(help="They follow MODEL. With none, --input or standard input is read.")
    ] = None,
    input: Annotated[
        Path | None, typer.Option("--input", "-i", help="Text, CSV, TSV, JSON, JSON Lines, Parquet or a batch file.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file for the results, with which a run can be resumed.")
    ] = None,
    format: Annotated[InputFormat, typer.Option(help="Of the input; auto goes by its name.")] = InputFormat.AUTO,
    prompt_column: Annotated[str | None, typer.Option(help="The input's column of prompts, if not prompt.")] = None,
    pass_through: Annotated[
        list[str] | None, typer.Option(help="A column that only has a request field's name. Repeat it for several.")
    ] = None,
    output_format: Annotated[OutputFormat | None, typer.Option(help="Of the results, if not jsonl.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Each text is a user's message.")] = False,
    max_tokens: Annotated[int | None, _of_prompts("If not 16, or for a chat all that fit.")] = None,
    temperature: Annotated[float | None, _of_prompts("If not 1; 0 is greedy.")] = None,
    top_p: Annotated[float | None, _of_prompts("Sample from the likeliest tokens with this much mass.")] = None,
    top_k: Annotated[int | None, _of_prompts("Sample from this many of the likeliest tokens.")] = None,
    stop: Annotated[list[str] | None, _of_prompts("A text that ends an answer. Repeat it for several.")] = None,
    seed: Annotated[int | None, _of_prompts("Each prompt's seed follows from it, if not from a random one.")] = None,
    fields: Annotated[str, _of_prompts('Other fields of an OpenAI request, as JSON: {"n": 4}.')] = "{}",
) -> None:
    """Generate for prompts, with no server. Run it again to go on after an interruption."""
    leads = enter_rank()
    warn_of_unread([*SHARED, *LOG_OPTIONS], "generate")
    named = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k, "stop": stop or None}
    defaults = _object(fields) | {name: value for name, value in named.items() if value is not None}
    if prompts and input:
        raise typer.BadParameter("give prompts as arguments or in a file, and not both", param_hint="--input")
    if leads and not (prompts or input) and os.isatty(0):
        raise typer.BadParameter("give some after MODEL, in --input, or on standard input", param_hint="PROMPTS")
    launcher.check_size(settings.layout.size, str(settings.layout))
    input, output = (None if path == Path("-") else path for path in (input, output))
    if output:
        _warn_of_a_misleading_name(output, output_format)
    columns = prompt_column, pass_through or [], output_format or OutputFormat.JSONL
    from nemo_inference.offline import run  # brings numpy, which --help should not wait for

    if not leads:
        run.follow(settings)
    elif failed := run.lead(settings, Task(prompts or [], input, output, format, chat, defaults, seed, *columns)):
        log.error("%d of the lines failed; their results say why", failed)
        raise typer.Exit(_SOME_FAILED)


def _warn_of_a_misleading_name(output: Path, format: OutputFormat | None) -> None:
    ending = output.suffix.lower()
    if not format and ending in (".csv", ".tsv", ".xlsx", ".parquet"):
        log.warning("%s will hold JSON Lines, despite its name; for CSV, give --output-format csv", output)
    if format is OutputFormat.CSV and ending in (".tsv", ".xlsx", ".parquet", ".json", ".jsonl"):
        log.warning("%s will hold CSV, separated by commas, despite its name", output)


def _object(text: str) -> dict[str, Any]:
    try:
        value = from_json(text.encode())
    except ValueError as error:
        raise typer.BadParameter(f"it is not JSON: {error}", param_hint="--fields") from None
    if not isinstance(value, dict):
        raise typer.BadParameter("it must be a JSON object", param_hint="--fields")
    return value
