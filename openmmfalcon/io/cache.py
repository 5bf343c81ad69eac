"""The folder of trained models, which many jobs may share. A cache that fails costs time, never the result."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from openmmfalcon.errors import FalconError
from openmmfalcon.io.model_file import FORMAT_VERSION, StoredModel, read_model, write_model
from openmmfalcon.progress import notify

_folders_reported: set[Path] = set()


class ModelCache:
    """The cache entry for one model, named by a hash of `key_parts` and the format version."""

    def __init__(self, key_parts: Mapping[str, Any]) -> None:
        folder = Path(os.environ.get("OPENMMFALCON_CACHE") or platformdirs.user_cache_dir("openmmfalcon"))
        key = json.dumps([FORMAT_VERSION, dict(key_parts)], sort_keys=True)
        self.path = folder.expanduser().absolute() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"

    def load(self) -> StoredModel | None:
        """The stored model, or None if there is none that can be read."""
        try:
            return read_model(self.path)
        except FalconError as error:
            if not isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
                notify(f"The cached model {self.path} is damaged or unreadable, so it is ignored.")
            return None

    def store(self, stored: StoredModel) -> None:
        """Replace the entry. A failure is reported once for each folder, and not raised."""
        folder = self.path.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write_model(self.path, stored)
        except (OSError, FalconError) as error:
            if folder not in _folders_reported:
                _folders_reported.add(folder)
                notify(
                    f"Cannot write to the model cache {folder} ({error.__cause__ or error}), so the next run will "
                    "train again. Set OPENMMFALCON_CACHE to a writable folder with free space."
                )

    @contextmanager
    def training_lock(self) -> Iterator[None]:
        """Wait until no other job is training this model. Call `load` again inside: that job may have finished it.

        The operating system frees the lock of a job that dies. Where no lock can be had, training goes on without.
        """
        import filelock

        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                # A soft lock is a file's mere existence, which outlives a job killed on another host.
                lock = filelock.FileLock(self.path.with_suffix(".lock"), fallback_to_soft=False)
                try:
                    stack.enter_context(lock.acquire(blocking=False))
                except filelock.Timeout:
                    notify(f"Another job is training this model. Waiting for it to finish (lock: {lock.lock_file}).")
                    stack.enter_context(lock.acquire())
            yield
