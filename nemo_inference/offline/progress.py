"""How far a run is, how fast it goes, and how long it has left."""

import logging
import sys
import time
from contextlib import AbstractContextManager, nullcontext

from tqdm import tqdm

from nemo_inference.jobs.ledger import Totals

log = logging.getLogger(__name__)

_LOG_SECONDS = 10


class Progress:
    """A bar on a terminal, and a line now and then in a log. Rates are of this run alone."""

    def __init__(self, total: int, before: Totals) -> None:
        self._total, self._before = total, before
        self._started = self._logged_at = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            self._bar = tqdm(total=total, initial=before.lines, unit="line", smoothing=0, dynamic_ncols=True)

    def aside(self) -> AbstractContextManager[None]:
        """Hides the bar while something else is written to the terminal."""
        return nullcontext() if self._bar is None else tqdm.external_write_mode(sys.stderr)

    def show(self, totals: Totals) -> None:
        seconds = (now := time.monotonic()) - self._started
        notes = f"{(totals.output_tokens - self._before.output_tokens) / seconds:.0f} tokens/s"
        notes += f", {totals.failed} failed" if totals.failed else ""
        if self._bar is not None:
            self._bar.n = totals.lines
            self._bar.set_postfix_str(notes)
        elif now - self._logged_at >= _LOG_SECONDS or totals.lines == self._total:
            form = "{n} of {total} lines, {rate_fmt}{postfix}; {remaining} left"
            details = {"unit": "line", "postfix": notes, "initial": self._before.lines, "bar_format": form}
            log.info("%s", tqdm.format_meter(totals.lines, self._total, seconds, **details))
            self._logged_at = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
