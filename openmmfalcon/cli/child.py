"""The process that samples one molecule of a folder. Its argument is the job as JSON, and so is its last line."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

from openmmfalcon.cli.inputs import read_input
from openmmfalcon.cli.outcome import Report, guarded
from openmmfalcon.cli.settings import Settings


def _stop_when_input_closes() -> None:
    """The supervisor closes it to ask for a stop, and so does the system when the supervisor dies."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _sample() -> Report:
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    order = json.loads(sys.argv[1])
    settings = Settings(**order["settings"])
    molecule = read_input([*map(Path, order["files"])], settings)
    from openmmfalcon.cli.run import sample  # Bad input need not wait for torch.

    return sample(molecule, settings, Path(order["output"]))


if __name__ == "__main__":
    print("\n" + json.dumps(guarded(_sample, None, "")), flush=True)
