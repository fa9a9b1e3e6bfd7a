"""Runs as text. Where there are several rounds, each figure is their median."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from nemo_inference.bench.results import Run, Spread, rounds
from nemo_inference.bench.workloads import Load

_HEADINGS = [
    ["", "", "Callers", "", "Output", "First token, s", "Next, ms", "Whole request, s", "Share of"],
    ["Server", "Workload", "or rate", "Requests", "tokens/s", "p50/p90/p99/max", "p50/p99", "p50/p90/p99/max", "limit"],
]


def table(runs: Iterable[Run]) -> str:
    groups = rounds(runs)
    loads = list(dict.fromkeys(load for _, load in groups))
    rows = [*_HEADINGS, *(_row(*key, groups[key]) for key in sorted(groups, key=lambda key: loads.index(key[1])))]
    notes = list(_hardware(groups))
    columns = [column for column in zip(*rows, strict=True) if any(column[len(_HEADINGS) :])]
    aligned = [
        [(cell.ljust if place < 2 else cell.rjust)(max(map(len, column))) for cell in column]
        for place, column in enumerate(columns)
    ]
    return "\n".join([*("  ".join(row).rstrip() for row in zip(*aligned, strict=True)), *[""] * bool(notes), *notes])


def _row(server: str, load: Load, runs: Sequence[Run]) -> list[str]:
    rates, limits = [run.output_tokens_per_second for run in runs], [run.limit for run in runs if run.limit]
    share = (
        limits
        and f"{median(it.share for it in limits):.0%} of {median(it.output_tokens_per_second for it in limits):.1f}"
    )
    return [
        server,
        load.title,
        load.pressure,
        str(load.requests),
        f"{median(rates):.1f}" + f" ({min(rates):.1f}-{max(rates):.1f})" * (len(runs) > 1),
        _percentiles([run.first_token_seconds for run in runs]),
        _percentiles([run.next_token_seconds for run in runs], ("p50", "p99"), 1000),
        _percentiles([run.latency_seconds for run in runs]),
        share or "",
    ]


def _percentiles(spreads: Sequence[Spread], names: Iterable[str] = tuple(Spread.model_fields), scale: int = 1) -> str:
    figures = [scale * median(getattr(spread, name) for spread in spreads) for name in names]
    decimals = 3 if figures[0] < 1 else 2 if figures[0] < 10 else 1
    return "/".join(f"{figure:.{decimals}f}" for figure in figures)


def _hardware(groups: dict[tuple[str, Load], list[Run]]) -> Iterator[str]:
    for server in dict.fromkeys(server for server, _ in groups):
        runs = [run for (name, _), group in groups.items() if name == server for run in group]
        if (limits := [run.limit for run in runs if run.limit]) and (engine := runs[0].engine):
            yield (
                f"{server}: {engine.threads * engine.ranks} thread(s) on the {engine.kernels} path "
                f"read {median(it.bytes_per_second for it in limits) / 1e9:.1f} GB/s, "
                f"and do {median(it.multiply_adds_per_second for it in limits) / 1e9:.0f} "
                "billion multiply-adds a second."
            )
