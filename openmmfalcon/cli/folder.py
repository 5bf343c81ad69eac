"""A folder of molecules, on this machine's cores or on a Dask cluster."""

import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from openmmfalcon.cli.files import find_molecules
from openmmfalcon.cli.job import Job
from openmmfalcon.cli.outcome import Report, Status, ended, uninterrupted
from openmmfalcon.cli.scheduler import connected
from openmmfalcon.cli.settings import Settings
from openmmfalcon.cli.table import TABLE, check_table_is_ours, table_row, write_table
from openmmfalcon.errors import FalconError
from openmmfalcon.machine import available_cores
from openmmfalcon.progress import Progress, notify

_SECONDS_BETWEEN_TABLES = 5.0


def sample_folder(folder: Path, settings: Settings, output: Path, scheduler: str | None, workers: int | None) -> Report:
    """Run the molecules that have no result yet. The table is kept up to date, also after a stop."""
    if scheduler and workers:
        raise FalconError("--workers is for this machine. On a scheduler, each worker's thread takes one molecule.")
    output = output.resolve()
    if output == folder.resolve():
        raise FalconError("The results would be read as molecules next time. Give --output another folder.")
    molecules = find_molecules(folder, {output, *map(Path, settings.forcefield)})
    check_table_is_ours(output / TABLE)
    jobs = {
        name: Job([file.absolute() for file in files], output / name, settings) for name, files in molecules.items()
    }
    reports = {name: job.finished_report() for name, job in jobs.items()}
    # Those that have failed before may well fail again, so they go last.
    waiting = sorted((name for name in jobs if not reports[name]), key=lambda name: jobs[name].was_tried)
    if len(waiting) < len(jobs):
        notify(f"{len(jobs) - len(waiting)} of {len(jobs)} molecules are done already.")

    with connected(scheduler) as client:
        output.mkdir(parents=True, exist_ok=True)
        futures: dict[Future[Report], str] = {}
        try:
            with _starter(client, workers or available_cores() // (settings.threads or 1) or 1) as start:
                futures |= {start(jobs[name]): name for name in waiting}
                _follow(futures, reports, output / TABLE)
        finally:
            with uninterrupted():
                reports |= {
                    name: _report(each) for each, name in futures.items() if each.done() and not each.cancelled()
                }
                write_table(output / TABLE, reports)
    return _overall(reports, output / TABLE)


@contextmanager
def _starter(client: Any, workers: int) -> Iterator[Any]:
    """A function that starts a job and returns its future. Leaving cancels the jobs that have not begun."""
    if client is None:
        stop, pool = threading.Event(), ThreadPoolExecutor(workers)
        try:
            yield lambda job: pool.submit(job.run, stop)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            stop.set()
            pool.shutdown()
        return
    if not client.nthreads():
        notify("The Dask cluster has no workers yet. Waiting for one.")
    executor = client.get_executor(pure=False)
    try:
        yield partial(executor.submit, Job.run)
    finally:
        executor.shutdown(wait=False)


def _follow(futures: dict[Future[Report], str], reports: dict[str, Report | None], table: Path) -> None:
    pending, written = set(futures), -_SECONDS_BETWEEN_TABLES
    is_stale = True
    with Progress("Molecules") as progress:
        while pending:
            if is_stale and monotonic() - written > _SECONDS_BETWEEN_TABLES:
                write_table(table, reports)
                is_stale, written = False, monotonic()
            done, pending = wait(pending, 1, FIRST_COMPLETED)
            for future in done:
                reports[futures[future]] = report = _report(future)
                is_stale = True
                if report["status"] != Status.OK:
                    notify(f"{futures[future]}: {report['status']}: {report['message']}")
            count = len(futures) - len(pending)
            progress.update(f"{count} of {len(futures)}", count / len(futures))


def _report(future: Future[Report]) -> Report:
    try:
        return future.result()
    except CancelledError:
        return ended(Status.STOPPED, "The Dask scheduler was lost, or cancelled it. Run the command again.")
    except FalconError as error:
        return ended(Status.BAD_INPUT, str(error))
    except Exception as error:
        if type(error).__name__ == "KilledWorker":
            return ended(Status.FAILED, "Each Dask worker that took this molecule died. Look in their logs.")
        return ended(Status.FAILED, f"{type(error).__name__}: {error}")


def _overall(reports: dict[str, Report | None], table: Path) -> Report:
    rows = [table_row(name, report) for name, report in reports.items()]
    counts = Counter(row["status"] for row in rows)
    failed = counts.keys() - {Status.OK, Status.REFUSED}
    status = Status.INCOMPLETE if failed else Status.REFUSED if counts[Status.REFUSED] else Status.OK
    tally = ", ".join(f"{count} {each}" for each, count in counts.most_common())
    summary = f"{tally}. The table is {table}."
    message = "" if status == Status.OK else f"{len(rows) - counts[Status.OK]} of {len(rows)} molecules. See the table."
    return ended(status, message) | {"table": str(table), "molecules": rows, "summary": summary}
