"""`nemo-inference bench`."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer
from tqdm import tqdm

from nemo_inference.bench import chart as charts
from nemo_inference.bench import results
from nemo_inference.bench.endpoint import Endpoint
from nemo_inference.bench.table import table
from nemo_inference.bench.target import Target
from nemo_inference.bench.workloads import LONG_PROMPT, Load, Workload, sized
from nemo_inference.environment import LOG_OPTIONS, warn_of_unread
from nemo_inference.errors import StartupError
from nemo_inference.settings import LONGEST_TIMEOUT

log = logging.getLogger(__name__)

_MOST_PROMPT_TOKENS = 1 << 24  # in one run of `long`
_FOR_FILES_TOO = "servers", "as_json", "chart", *LOG_OPTIONS


def _several(help: str, **more: Any) -> Any:
    return typer.Option(help=f"{help} Repeat it for several.", **more)


def bench(
    context: typer.Context,
    servers: Annotated[list[str], typer.Argument(help="Each a URL or a file of results, with NAME= before it or not.")],
    workload: Annotated[list[Workload] | None, _several("What to send, if not mixed.")] = None,
    callers: Annotated[list[int] | None, _several("Requests at once, if not the workload's.", min=1, max=4096)] = None,
    rate: Annotated[list[float] | None, _several("Requests a second, as Poisson arrivals.")] = None,
    requests: Annotated[int | None, typer.Option(help="In a run, if not the workload's.", min=1, max=100_000)] = None,
    prompt_tokens: Annotated[list[int] | None, _several(f"For long, if not {LONG_PROMPT}.", min=1)] = None,
    half: Annotated[
        bool, typer.Option("--half", help="Halve the workload's callers and requests, for a large model.")
    ] = False,
    temperature: Annotated[list[float] | None, _several("If not the workload's; 0 is greedy.")] = None,
    rounds: Annotated[int, typer.Option(help="How often to run it all; servers take turns.", min=1)] = 1,
    seed: Annotated[int, typer.Option(help="Of the lengths and the arrivals.")] = 0,
    reuse_prompts: Annotated[
        bool, typer.Option("--reuse-prompts", help="Draw the prompts from the seed too, so that a cache may have them.")
    ] = False,
    limit: Annotated[bool, typer.Option(help="Measure this machine, for nemo-inference's share of its limit.")] = True,
    model: Annotated[list[str] | None, _several("If not each server's first; requests take them in turn.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="BENCH_API_KEY", help="Sent to every URL.")] = None,
    timeout: Annotated[
        int, typer.Option(help="Seconds to wait for a silent server.", min=1, max=LONGEST_TIMEOUT)
    ] = 600,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    save: Annotated[Path | None, typer.Option(help="A JSON file to add each new run to.")] = None,
    chart: Annotated[Path | None, typer.Option(help="An .svg or .png file to draw the results in.")] = None,
) -> None:
    """Measure the throughput and latency of OpenAI-compatible servers, or show saved results."""
    warn_of_unread(LOG_OPTIONS, "bench")
    loads = _loads(workload or [Workload.MIXED], callers or [], rate or [], requests, prompt_tokens or [], seed, half)
    if not all(0 <= it <= 2 for it in temperature or ()):
        raise typer.BadParameter("it must be from 0 to 2", param_hint="--temperature")
    if temperature:
        loads = [replace(load, temperature=it) for load, it in product(loads, dict.fromkeys(temperature))]
    runs, endpoints = _open(servers, api_key, timeout)
    if not endpoints:
        _refuse_idle_options(context)
    if chart:
        charts.check(chart)
    if save:
        results.append(save, [])
    targets = [Target(name, endpoint, model or [], limit) for name, endpoint in endpoints]
    try:
        for run in _measure(targets, loads, rounds, reuse_prompts):
            runs.append(run)
            if save:
                results.append(save, [run])
    finally:  # what was measured before a failure is still shown
        if runs:
            typer.echo(results.to_json(runs) if as_json else table(runs))
    if chart:
        charts.write(chart, runs)


def _loads(
    workloads: list[Workload],
    callers: list[int],
    rates: list[float],
    requests: int | None,
    lengths: list[int],
    seed: int,
    half: bool,
) -> list[Load]:
    if not all(0 < rate < math.inf for rate in rates):
        raise typer.BadParameter("it must be a number above 0", param_hint="--rate")
    if lengths and Workload.LONG not in workloads:
        raise typer.BadParameter("it is for --workload long", param_hint="--prompt-tokens")
    if requests and requests < max(callers, default=1):
        raise typer.BadParameter("there must be one for each caller at least", param_hint="--requests")
    if half and requests and (callers or rates):
        raise typer.BadParameter("the other options leave it nothing to halve", param_hint="--half")
    paces = [*((count, None) for count in callers), *((None, rate) for rate in rates)] or [(None, None)]
    choices = product(workloads, lengths or [0], paces)
    loads = list(
        dict.fromkeys(sized(workload, *pace, requests, length, seed, half) for workload, length, pace in choices)
    )
    if any(load.requests * (load.prompt_tokens or 0) > _MOST_PROMPT_TOKENS for load in loads):
        raise typer.BadParameter(f"a run's prompts may have {_MOST_PROMPT_TOKENS} in all", param_hint="--prompt-tokens")
    return loads


def _open(servers: list[str], key: str | None, timeout: int) -> tuple[list[results.Run], list[tuple[str, Endpoint]]]:
    runs, endpoints = [], []
    for server in servers:
        name, _, source = server.partition("=")
        if not source or "://" in name or ("://" not in source and Path(server).exists()):
            name, source = "", server
        if "://" in source:
            endpoint = Endpoint(source, key, timeout)
            endpoints.append((name or endpoint.place, endpoint))
        elif not Path(source).exists():
            raise StartupError(f"{source} is not a file, and a URL begins with http:// or https://")
        elif saved := results.read(Path(source)):
            runs += [run.model_copy(update={"server": name or run.server}) for run in saved]
        else:
            raise StartupError(f"{source} holds no runs")
    if len({name for name, _ in endpoints}) < len(endpoints):
        raise StartupError("two URLs have one name; give each its own, as NAME=URL")
    return runs, endpoints


def _refuse_idle_options(context: typer.Context) -> None:
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name not in _FOR_FILES_TOO and source and source.name == "COMMANDLINE":
            raise typer.BadParameter("it is for measuring, and no URL is given", param_hint=parameter.opts[0])


def _measure(targets: Sequence[Target], loads: list[Load], rounds: int, reuse_prompts: bool) -> Iterator[results.Run]:
    for number in range(1, rounds + 1):
        for load, target in product(loads, targets):
            title = f"{target.name}: {load.title} at {load.pressure}" + f", round {number}" * (rounds > 1)
            with tqdm(desc=title, total=load.requests, unit="request", leave=False, disable=None) as bar:
                run = target.run(load, reuse_prompts, bar.update)
            log.info("%s: %.1f tokens/s for %.1f s", title, run.output_tokens_per_second, run.seconds)
            yield run
