import logging
import sys

import pytest

from openmmfalcon import progress
from openmmfalcon.progress import Progress, notify


@pytest.fixture
def logger(monkeypatch):
    """The package's logger as a script with no logging set up has it."""
    logger = logging.Logger("openmmfalcon")
    monkeypatch.setattr(progress, "_logger", logger)
    return logger


@pytest.fixture
def work(monkeypatch):
    """Run a job on a fake clock, with one update a second."""

    def work(fractions):
        now = 0
        monkeypatch.setattr(progress, "monotonic", lambda: now)
        with Progress("Training") as report:
            for fraction in fractions:
                now += 1
                report.update("flow map", fraction, 0.625 if now == 1 else None)

    return work


MINUTE = [second / 60 for second in range(1, 61)]


def test_a_batch_job_gets_occasional_lines_on_stderr(logger, work, capsys):
    work(MINUTE)
    notify("A note.")
    out, err = capsys.readouterr()
    assert not out
    assert err.splitlines() == [
        "openmmfalcon: Training: 3%, flow map, ESS 0.625, 00:58 left",
        "openmmfalcon: Training: 37%, flow map, ESS 0.625, 00:38 left",
        "openmmfalcon: Training: 70%, flow map, ESS 0.625, 00:18 left",
        "openmmfalcon: Training: done in 01:00, ESS 0.625",
        "openmmfalcon: A note.",
    ]


@pytest.mark.parametrize("terminal", [False, True])
def test_short_and_silenced_work_prints_nothing(logger, work, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    work([0.5])
    logger.setLevel(logging.ERROR)
    work(MINUTE)
    notify("A note.")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("level", "lines"), [(logging.INFO, 5), (logging.WARNING, 1), (logging.ERROR, 0)])
def test_the_users_logging_governs(work, capsys, caplog, level, lines):
    caplog.set_level(level)
    work(MINUTE)
    notify("A note.")
    assert [record.name for record in caplog.records] == ["openmmfalcon"] * lines
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_one_bar_that_can_move_backwards(logger, work, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    work([0, 0, 0.9, 0.5, 1.2])
    err = capsys.readouterr().err
    assert err.count("\n") == 1
    assert err.index("90%") < err.index("50%") < err.index("flow map, ESS 0.625, 00:04 left") < err.index("done in")


def test_interrupted_work_is_not_called_done(logger, work, capsys):
    def interrupted():
        yield from MINUTE[:5]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        work(interrupted())
    assert "stopped after 00:05" in capsys.readouterr().err
