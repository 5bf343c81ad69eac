"""A Dask cluster of real processes, on the loopback interface and with no dashboard."""

from contextlib import contextmanager

from distributed import Client, LocalCluster


@contextmanager
def local_client(workers, threads=1):
    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0, "silence_logs": "CRITICAL"}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=threads, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
