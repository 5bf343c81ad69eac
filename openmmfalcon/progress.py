"""Tell the user what is going on: a bar where someone is watching, and occasional log lines elsewhere."""

import logging
import sys
from time import monotonic
from types import TracebackType
from typing import Self

from tqdm import tqdm

QUIET_SECONDS = 2.0
SECONDS_BETWEEN_LINES = 20.0

_logger = logging.getLogger("openmmfalcon")


def notify(message: str) -> None:
    """Give the user a one-off note. It is logged as a warning, so that a default logging set-up does not hide it."""
    _log(logging.WARNING, message)


class Progress:
    """A context manager that shows the stage, ESS and time left of long work. Short work prints nothing."""

    def __init__(self, description: str) -> None:
        self._description = description
        self._bar: tqdm | None = None
        self._ess: float | None = None
        self._shown = False

    def __enter__(self) -> Self:
        self._start = monotonic()
        self._next_line = self._start + QUIET_SECONDS
        return self

    def update(self, stage: str, fraction_done: float, ess: float | None = None) -> None:
        """Report progress. `fraction_done` may fall when work is extended; an ESS stays until the next one."""
        if ess is not None:
            self._ess = ess
        now = monotonic()
        if now < self._next_line:
            return
        fraction = min(max(fraction_done, 0.0), 1.0)
        status = stage + self._ess_text()
        if fraction > 0:
            status += f", {tqdm.format_interval((now - self._start) * (1 - fraction) / fraction)} left"
        if not self._shown and _is_watched() and not _is_silenced(logging.INFO):
            layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
            self._bar = tqdm(desc=self._description, total=1.0, bar_format=layout, dynamic_ncols=True)
        self._shown = True
        if self._bar is None:
            _log(logging.INFO, f"{self._description}: {fraction:.0%}, {status}")
            self._next_line = now + SECONDS_BETWEEN_LINES
        else:
            self._bar.n = fraction
            self._bar.set_postfix_str(status)
            self._next_line = now + self._bar.mininterval

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        elapsed = tqdm.format_interval(monotonic() - self._start)
        status = f"{'done in' if kind is None else 'stopped after'} {elapsed}{self._ess_text()}"
        if self._bar is not None:
            if kind is None:
                self._bar.n = 1.0
            self._bar.set_postfix_str(status)
            self._bar.close()
        elif self._shown:
            _log(logging.INFO, f"{self._description}: {status}")

    def _ess_text(self) -> str:
        return "" if self._ess is None else f", ESS {self._ess:.3g}"


def _is_watched() -> bool:
    """Whether stderr is a terminal or a notebook's output cell."""
    return sys.stderr is not None and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))


def _is_silenced(level: int) -> bool:
    """Whether the user has turned this level off. The root logger's default level is no choice of theirs."""
    return _logger.disabled or _logger.level > level or _logger.manager.disable >= level


def _log(level: int, message: str) -> None:
    if _logger.hasHandlers():
        _logger.log(level, message)
    elif not _is_silenced(level):
        # With no handlers logging would drop progress lines, and adding one would double them once the user has.
        tqdm.write(f"openmmfalcon: {message}", file=sys.stderr)
