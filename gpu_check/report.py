"""The report, in Markdown. Each line is printed and saved as it comes, so a run that is cut short leaves one too."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Report:
    def __init__(self, path: Path) -> None:
        self.failures = 0
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")

    def line(self, text: str) -> None:
        print(text, flush=True)
        with self._path.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def check(self, passed: bool, text: str) -> None:
        self.failures += not passed
        self.line(f"- {'passed' if passed else '**FAILED**'}: {text}")

    def target(self, text: str, ratio: float, least: float) -> None:
        """A speed fails no run."""
        self.line(f"- {text}: {ratio:.3f} (target {least}, {'met' if ratio >= least else 'missed'})")

    @contextmanager
    def section(self, title: str, level: int = 2) -> Iterator[None]:
        """An error fails this section, and the next still runs."""
        self.line(f"\n{'#' * level} {title}\n")
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.check(False, f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")
        self.line(f"- took {time.monotonic() - start:.0f} s")
