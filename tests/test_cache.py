import errno
import fcntl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import platformdirs
import pytest
import torch

from openmmfalcon.io import cache
from openmmfalcon.io.cache import ModelCache
from openmmfalcon.io.model_file import StoredModel

KEY = {"system": "abc", "temperature": 300.0}
MODEL = StoredModel({"w": torch.ones(2)}, {"steps": 2})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "new" / "cache"
    monkeypatch.setenv("OPENMMFALCON_CACHE", str(folder))
    return folder


def test_an_entry_is_found_by_its_key_and_format_alone(folder, monkeypatch, caplog):
    assert ModelCache(KEY).load() is None
    ModelCache(KEY).store(MODEL)
    assert list(folder.iterdir()) == [ModelCache(KEY).path]
    assert ModelCache(dict(reversed(KEY.items()))).load().metadata == MODEL.metadata
    assert ModelCache(KEY | {"temperature": 310.0}).load() is None
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    assert ModelCache(KEY).load() is None
    assert not caplog.records


def test_the_default_folder_is_the_users(monkeypatch):
    monkeypatch.setenv("OPENMMFALCON_CACHE", "")
    assert ModelCache(KEY).path.parent == platformdirs.user_cache_path("openmmfalcon")


def test_a_damaged_entry_is_reported_and_replaced(caplog):
    entry = ModelCache(KEY)
    entry.store(MODEL)
    entry.path.write_bytes(entry.path.read_bytes()[:-1])
    assert entry.load() is None
    assert "damaged" in caplog.text
    entry.store(MODEL)
    assert entry.load().metadata == MODEL.metadata


def test_an_unusable_folder_is_reported_once_and_stops_nothing(folder, caplog):
    folder.parent.touch()
    for _ in range(2):
        with ModelCache(KEY).training_lock():
            assert ModelCache(KEY).load() is None
            ModelCache(KEY).store(MODEL)
    (record,) = caplog.records
    assert "OPENMMFALCON_CACHE" in record.message


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_training_goes_on_where_locks_do_not_work(monkeypatch, code):
    def fail(*arguments):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", fail)
    with ModelCache(KEY).training_lock(), ModelCache(KEY).training_lock():
        ModelCache(KEY).store(MODEL)
    assert ModelCache(KEY).load() is not None


def test_a_failed_training_frees_the_lock_and_keeps_its_error(caplog):
    for _ in range(2):
        with pytest.raises(OSError, match="from training"), ModelCache(KEY).training_lock():
            raise OSError("from training")
    assert not caplog.records


def test_many_jobs_train_once(caplog):
    trainings, start = [], threading.Barrier(4)

    def job(_):
        entry = ModelCache(KEY)
        start.wait()
        with entry.training_lock():
            if entry.load() is None:
                time.sleep(0.3)
                trainings.append(1)
                entry.store(MODEL)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(4)))
    assert trainings == [1]
    assert "Waiting" in caplog.text


def test_a_killed_job_blocks_nobody(caplog):
    script = f"""
import time
from openmmfalcon.io.cache import ModelCache
with ModelCache({KEY}).training_lock():
    print(flush=True)
    time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        threading.Timer(1, holder.kill).start()
        start = time.monotonic()
        with ModelCache(KEY).training_lock():
            assert time.monotonic() - start < 30
    assert "Waiting" in caplog.text
