"""Throughput against latency: a panel for each workload, a line for each server, a point for each load."""

import importlib.util
import io
import os
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from nemo_inference.bench.results import Run, rounds
from nemo_inference.errors import StartupError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MARKERS = "osD^vPX"
_COLUMNS = 3


class _Point(NamedTuple):
    pressure: float
    label: str
    latency: float
    throughput: float


def check(path: Path) -> None:
    """Refuses a chart that cannot be written, before minutes are spent on measuring."""
    if path.suffix.lower() not in (".svg", ".png"):
        raise StartupError(f"--chart {path} must end in .svg or .png")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise StartupError(f"cannot write {path}: it must name a file in a folder that can be written")
    if not importlib.util.find_spec("matplotlib"):
        raise StartupError("--chart needs matplotlib: pip install 'nemo-inference[chart]'")


def write(path: Path, runs: Iterable[Run]) -> None:
    import matplotlib

    image, kind = io.BytesIO(), path.suffix[1:].lower()
    # Names stay text, and the same runs give the same file.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "chart"}):
        draw(runs).savefig(image, format=kind, dpi=150, metadata={"Date": None})
    try:
        path.write_bytes(image.getvalue())
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


def draw(runs: Iterable[Run]) -> "Figure":
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, list[_Point]]] = {}
    for (server, load), group in rounds(runs).items():
        title = f"{load.title}, by {'requests a second' if load.rate else 'number of callers'}"
        figures = (
            median(run.latency_seconds.p50 for run in group),
            median(run.output_tokens_per_second for run in group),
        )
        point = _Point(load.rate or load.callers or 0, load.pressure, *figures)
        panels.setdefault(title, {}).setdefault(server, []).append(point)
    servers = list(dict.fromkeys(server for lines in panels.values() for server in lines))
    rows, columns = -(-len(panels) // _COLUMNS), min(len(panels), _COLUMNS)
    figure, handles = Figure(figsize=(2.5 + 4 * columns, 0.4 + 3.8 * rows), layout="constrained"), {}
    for place, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=title)
        for server, points in lines.items():
            handles[server] = _line(axes, sorted(points), servers.index(server))
        _label(axes)
    figure.legend(handles.values(), list(handles), loc="outside lower center", ncols=2 + columns, frameon=False)
    return figure


def _line(axes: "Axes", points: list[_Point], index: int) -> "Line2D":
    _, labels, latencies, throughputs = zip(*points, strict=True)
    [line] = axes.plot(latencies, throughputs, color=f"C{index}", marker=_MARKERS[index % len(_MARKERS)])
    for label, *at in zip(labels, latencies, throughputs, strict=True):
        axes.annotate(label, tuple(at), (0, 6), textcoords="offset points", ha="center", color=f"C{index}", size=8)
    return line


def _label(axes: "Axes") -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    axes.set(xscale="log", xlabel="Median seconds for a request", ylabel="Output tokens a second")
    (left, right), (_, top) = axes.dataLim.intervalx, axes.dataLim.intervaly
    axes.set(xlim=(left / 1.6, right * 1.6), ylim=(0, top * 1.12))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if right < 500 * left else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
