"""Every use of what Dask doesn't promise to keep. After an upgrade of Dask, look here first."""

import asyncio
import logging
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import distributed.client
import distributed.utils
from distributed import Client, Scheduler, SpecCluster, Status, Worker, get_worker
from distributed.comm import inproc
from distributed.http.routing import RoutingApplication
from distributed.utils import sync
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

from hpcpm.engine.progress import Board, Dashboard
from hpcpm.engine.tls import keep_errors_apart
from hpcpm.engine.token_gate import TokenGate

LOOPBACK = "127.0.0.1"

# Dask's timers would take a tenth of a core for each worker, to watch blocks that last seconds.
CALM = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "1s",
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.diagnostics.nvml": False,
    # Our scratch folders are private, and locks hang on some network file systems.
    "distributed.worker.use-file-locking": False,
}


class WorkerView(NamedTuple):
    name: str
    is_busy: bool
    #: Since its last heartbeat.
    silent_seconds: float


class PrivateWorker(Worker):
    """Serves no web pages, and doesn't wait for its block when told to stop."""

    _leaving = False
    _heartbeat: asyncio.Task[None] | None = None

    def __init__(self, *args: Any, **options: Any) -> None:
        if options.get("protocol") != "inproc":
            keep_errors_apart()
        super().__init__(*args, **options)

    def start_http_server(self, *args: Any, **options: Any) -> None:
        pass

    async def heartbeat(self) -> None:
        if not self._leaving:
            self._heartbeat = asyncio.current_task()
            await super().heartbeat()

    async def close(self, *args: Any, **options: Any) -> Any:
        # Dask logs an error for a heartbeat that is still on its way when the worker closes.
        self._leaving = True
        if self._heartbeat and self._heartbeat is not asyncio.current_task():
            await asyncio.wait([self._heartbeat], timeout=1)
        return await super().close(*args, **{**options, "executor_wait": False})


class PrivateScheduler(Scheduler):
    """Serves its pages only behind a token, and loads them when they are first asked for."""

    def __init__(self, *, board: Board, pages_on_loopback: bool = True, **options: Any) -> None:
        self.board, self._pages_on_loopback = board, pages_on_loopback
        super().__init__(**{**options, "dashboard": False})

    async def listen(self, *args: Any, **options: Any) -> None:
        # On every interface, Dask would go by the address that has a route to the internet.
        await super().listen(*args, **{**options, "default_host": socket.gethostname()})

    def start_http_server(self, routes: Any, dashboard_address: Any, *_: Any, **__: Any) -> None:
        self.http_application = RoutingApplication(routes, log_function=lambda handler: None)
        gate = TokenGate(lambda: self._pages)
        host = LOOPBACK if self._pages_on_loopback else "0.0.0.0"
        wished_port = int(str(dashboard_address or 0).rpartition(":")[2])
        try:
            (listening,) = bind_sockets(wished_port, host, socket.AF_INET)
        except OSError:  # a site's default port is taken by its first user
            (listening,) = bind_sockets(0, host, socket.AF_INET)
        port = listening.getsockname()[1]
        server: Any = HTTPServer(gate)
        server.add_socket(listening)
        server.address, server.port = host, port
        self.http_server = self.services["dashboard"] = server
        link = f"http://{LOOPBACK}:{port}/{gate.token}/status"
        self.board.dashboard = Dashboard(link, socket.gethostname(), port, self._pages_on_loopback)

    def worker_send(self, worker: str, msg: dict[str, Any]) -> None:
        # To tell each of thousands of workers of each other's end would take minutes.
        if self.status == Status.running or msg["op"] != "remove-worker":
            super().worker_send(worker, msg)

    async def look_at_workers(self) -> tuple[list[WorkerView], int]:
        """Every worker, and how many tasks could be running."""
        workers, now = self.workers.values(), time.time()
        ready = len(self.queued) + len(self.unrunnable)
        return (
            [
                WorkerView(str(own.name), bool(own.processing), now - own.last_seen)
                for own in workers
            ],
            ready + sum(len(worker.processing) for worker in workers),
        )

    async def drop_workers(self, names: list[str]) -> None:
        """Give their tasks to others, without waiting for an answer that may never come."""
        for address in [own.address for own in self.workers.values() if own.name in names]:
            await self.remove_worker(address, expected=True, stimulus_id=f"drop-{time.time()}")

    async def cancel_unfinished(self, why: str) -> None:
        """Wake every client that waits for a task, with this message."""
        for name, client in list(self.clients.items()):
            keys = [task.key for task in client.wants_what if task.state not in ("memory", "erred")]
            if keys:
                self.stimulus_cancel(keys, name, force=True, reason="no workers", msg=why)

    @cached_property
    def _pages(self) -> RoutingApplication:
        from distributed.dashboard.components import add_periodic_callback
        from distributed.dashboard.core import BokehApplication
        from distributed.dashboard.scheduler import applications, status_doc, template_variables

        from hpcpm.engine.dashboard import RunProgress

        def status_page(scheduler: Scheduler, extra: Any, page: Any) -> None:
            # Dask's own bars count only the few blocks that are in flight.
            status_doc(scheduler, extra, page)
            page.remove_root(next(root for root in page.roots if root.name == "task_progress"))
            progress = RunProgress(self.board, name="task_progress")
            add_periodic_callback(page, progress, 500)
            page.add_root(progress.root)

        pages = {**applications, "/status": status_page}
        bokeh = BokehApplication(pages, self, template_variables=template_variables(self))
        self.http_application.add_application(bokeh)
        bokeh.initialize(self.loop)
        bokeh.start()
        return self.http_application


def _forget_parents_threads() -> None:
    """A forked child has none of the threads that these would wait for."""
    distributed.utils._offload_executor = ThreadPoolExecutor(1, "Dask-Offload")
    distributed.client._global_clients.clear()
    distributed.client._current_client.set(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)


def quieten() -> None:
    """Dask narrates every connection by default, and some after its cluster has closed."""
    logger = logging.getLogger("distributed")
    if logger.level == logging.INFO:
        logger.setLevel(logging.WARNING)


def name_this_process_by_loopback() -> None:
    """In-process addresses hold an IP, which Dask finds by routing to a public one."""
    manager: Any = inproc.global_manager
    manager._ip = manager._ip or LOOPBACK


def owning_client(cluster: SpecCluster, as_default: bool = True) -> Client:
    """A client whose ``close`` also closes the cluster, and stops their thread."""
    client = Client(cluster, set_as_default=as_default)
    client._start_arg = None  # as if the client had started the cluster
    cluster._loop_runner.stop()  # leaves the client as the loop's only user
    return client


def read_metadata_on_worker(key: str) -> Any:
    """In a task, what the client stored on the scheduler. Unlike get_client, it opens nothing."""
    worker = get_worker()
    return sync(worker.loop, worker.scheduler.get_metadata, keys=[key], default=None)
