"""One molecule of a folder. It runs in a process of its own, so that a crash or a hang costs only that molecule."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from time import monotonic

from openmmfalcon.cli.files import digest
from openmmfalcon.cli.outcome import DEBUG_VARIABLE, Report, Status, ended
from openmmfalcon.cli.output import SUMMARY_JSON, check_output, remove_stages
from openmmfalcon.cli.settings import Settings

LOG = "log.txt"
# A process that has been told to stop gets this long to store its training.
_GRACE_SECONDS = 5.0
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENMM_CPU_THREADS")
# These change how a result is reached, but not what is asked for.
_RESOURCES = ("time_limit", "cache", "device", "threads")


@dataclass(frozen=True)
class Job:
    """Paths are absolute. The summary in `output` is the only record, so any machine may have written it."""

    files: list[Path]
    output: Path
    settings: Settings

    @property
    def was_tried(self) -> bool:
        return (self.output / LOG).exists()

    def finished_report(self) -> Report | None:
        """The stored report, if it is whole and another run would only repeat it."""
        try:
            report: Report = json.loads((self.output / SUMMARY_JSON).read_bytes())
            digests, options = report["input"]["files"], report["settings"]
            # More time may turn a refusal into an answer.
            has_more_time = (options["time_limit"] or math.inf) < (self.settings.time_limit or math.inf)
            is_finished = (
                (report["status"] == Status.OK or not has_more_time)
                and all(options[name] == now for name, now in asdict(self.settings).items() if name not in _RESOURCES)
                and all(str(file) in digests for file in self.files)
                and all(digest(Path(file)) == then for file, then in digests.items())
                and all((self.output / name).is_file() for name in report["files"])
            )
        except (OSError, ValueError, LookupError, TypeError):
            return None
        return report if is_finished else None

    def run(self, stop: threading.Event | None = None) -> Report:
        """Sample the molecule. Setting `stop` ends it early."""
        if missing := [file for file in (*self.files, self.output.parent) if not file.exists()]:
            return ended(Status.FAILED, f"The worker cannot see {missing[0]}. Workers must share this file system.")
        # A worker may have finished it since it was queued, for a command that was stopped.
        if report := self.finished_report():
            return report
        check_output(self.output, self.was_tried or (self.output / SUMMARY_JSON).exists(), self.files)
        self.output.mkdir(exist_ok=True)
        started = monotonic()
        report = self._supervise(stop or threading.Event())
        return {"seconds": round(monotonic() - started, 1)} | report

    def _supervise(self, stop: threading.Event) -> Report:
        limit = self.settings.time_limit
        assert limit is not None
        order = {"files": [*map(str, self.files)], "output": str(self.output), "settings": asdict(self.settings)}
        environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(self.settings.threads)) | {DEBUG_VARIABLE: "1"}
        with (self.output / LOG).open("wb") as log, tempfile.TemporaryFile() as answer:
            command = [sys.executable, "-P", "-m", "openmmfalcon.cli.child", json.dumps(order)]
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=answer, stderr=log, env=environment) as child:
                assert child.stdin is not None
                deadline = monotonic() + limit
                while child.poll() is None and monotonic() < deadline and not stop.wait(0.05):
                    pass
                timed_out = child.poll() is None and not stop.is_set()
                child.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_SECONDS)
                child.kill()
            answer.seek(0)
            # Libraries may have printed before it.
            last_line = answer.read().rstrip().rpartition(b"\n")[2]
        try:
            report = json.loads(last_line)
            status = report["status"]
        except (ValueError, LookupError, TypeError):
            remove_stages(self.output)
            status = Status.STOPPED if timed_out or stop.is_set() else Status.FAILED
            report = ended(status, f"Its process {_fate(child.returncode)}. See {LOG}.")
        if timed_out and status == Status.STOPPED:
            return ended(Status.TIMED_OUT, f"The time limit of {limit:g} s has passed. Raise --time-limit.")
        return report


def _fate(code: int) -> str:
    if code >= 0:
        return f"ended with code {code} and no result"
    hint = ", perhaps for want of memory" if -code == signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
