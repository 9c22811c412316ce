"""Runs a server in this process, from binding its port to the last worker's exit."""

import asyncio
import contextlib
import errno
import logging
import os
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import psutil

from roundhouse.api.http.policy import AccessOptions, is_loopback
from roundhouse.bulk.batches import Batches
from roundhouse.cli.config import Config
from roundhouse.cli.display import Bars, StderrHandler
from roundhouse.cli.server import declared, reloading
from roundhouse.cli.server.ports import Ports
from roundhouse.core.errors import InvalidRequest, RoundhouseError
from roundhouse.core.system import logs, machine
from roundhouse.core.system.extras import require
from roundhouse.core.system.lifetime import STOP_SIGNALS, run_loop
from roundhouse.pool import status
from roundhouse.pool.names.changes import Change
from roundhouse.pool.pool import Pool, PoolOptions
from roundhouse.store import daemon, keys
from roundhouse.store.database import Database
from roundhouse.store.home import Home
from roundhouse.store.instance import Instance, Version
from roundhouse.store.resolving import sources
from roundhouse.traffic.service import Traffic
from roundhouse.training.queue import Queue
from roundhouse.workers.nodes import Cluster

log = logging.getLogger(__name__)


def bind(config: Config, database: Database) -> socket.socket:
    """Everything that can be refused before a model is touched."""
    try:
        addresses = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"The host {config.host!r} is unknown: {error}.") from None
    family, _, _, _, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
    closed = config.api_key or config.admin_key or keys.read(database) or database.home.closed.exists()
    if not (closed or is_loopback(str(address[0]))):
        raise InvalidRequest(
            f"Listening on {config.host} would let anyone on the network in. "
            "Give --api-key, or make a key with 'roundhouse keys create NAME'."
        )
    if config.tls_cert or config.tls_key:
        _check_certificate(config)
    try:
        return socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise InvalidRequest(
                f"Cannot listen on {config.host}:{config.port}: {os.strerror(error.errno or 0)}."
            ) from None
        ours = daemon.is_running(database.home, config.port)
        owner = f"a Roundhouse server ('roundhouse stop --port {config.port}' ends it)" if ours else "another program"
        raise InvalidRequest(f"Port {config.port} is in use by {owner}. Choose another with --port.") from None


def url_of(config: Config, port: int) -> str:
    return (
        f"{'https' if config.tls_cert else 'http'}://{f'[{config.host}]' if ':' in config.host else config.host}:{port}"
    )


def run(
    config: Config,
    named: Mapping[str, str],
    *,
    quiet: bool,
    reload: bool = False,
    alone: contextlib.AbstractContextManager[None] | None = None,
) -> None:
    """`named` are the models of the command line, by name.

    With `alone`, which is entered while it runs, the server has no other names and ends if one of them fails to load.
    """
    database = Database(Home.find())
    with bind(config, database) as bound:
        host, port = bound.getsockname()[:2]
        logs.start(database.home.log(port), None if quiet else StderrHandler())
        instance = _take_instance(database, config.instance, port)
        certificate = config.tls_cert and os.path.abspath(config.tls_cert)
        identity = (os.getpid(), psutil.Process().create_time(), secrets.token_urlsafe(32))
        record = daemon.Daemon(host, port, instance.name, *identity, certificate)
        with daemon.owning(database.home, record), alone or contextlib.nullcontext(), _joined(config.ray):
            try:
                for name in instance.read_names() if alone else ():
                    instance.write_name(name, None)
                run_loop(Server(config, instance, record).run(bound, named, quiet, bool(alone), reload))
            finally:
                instance.release()
                database.close()  # while the port's lock still says that it runs


@contextlib.contextmanager
def _joined(address: str | None) -> Iterator[None]:
    if not address:
        yield
        return
    require("ray", "cluster", "--ray")
    from roundhouse.workers.cluster import connection

    connection.connect(address)
    try:
        yield
    finally:
        connection.disconnect()


class Server:
    def __init__(self, config: Config, instance: Instance, record: daemon.Daemon) -> None:
        self._config, self._instance, self._record = config, instance, record
        self._stopping = asyncio.Event()
        self._listener: Any = None

    async def run(
        self, bound: socket.socket, named: Mapping[str, str], quiet: bool, strict: bool, reload: bool
    ) -> None:
        with self._handling_signals():
            async with self._cluster() as cluster:

                async def start(pool: Pool) -> None:
                    await self._start_models(pool, named, quiet, strict)
                    if reload:
                        await reloading.watch(pool)

                await self.serve(bound, start, named=named, cluster=cluster)
        log.info("Stopped")

    @contextlib.asynccontextmanager
    async def _cluster(self) -> AsyncIterator[Cluster | None]:
        if not self._config.ray:
            yield None
            return
        from roundhouse.workers.cluster.connection import RayCluster

        home, config = self._instance.database.home, self._config
        async with RayCluster(home, self._instance.name, config.threads, config.memory.get("ram")) as cluster:
            yield cluster

    async def serve(
        self,
        bound: socket.socket,
        start: Callable[[Pool], Coroutine[Any, Any, None]] | None = None,
        *,
        training: bool = True,
        lasting: bool = True,
        named: Mapping[str, str] | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        """A server that is not `lasting` opens no other port and works on no batch.

        The first of the `named` models answers on RWKV-Runner's port until another is switched to.
        """
        config, cores = self._config, self._config.threads or machine.cores()
        named = named or {}
        options = PoolOptions(
            config.memory, cores, config.strategy, config.idle_timeout, config.hang_timeout, config.max_queue
        )
        pool = Pool(self._instance, options, cluster)
        traffic = Traffic(pool)
        queue = Queue(pool, traffic.recorder, config.trainers, cores)
        # The web stack takes as long to import as a model to load, so they overlap. Clients wait in the backlog.
        guard = asyncio.create_task(self._guard())
        pool.ports = ports = Ports(pool, config, bound, lambda: asyncio.shield(guard)) if lasting else None
        bulk = Batches(self._instance, lambda caller, route, line: execute(app, guard.result(), caller, route, line))
        starting = asyncio.create_task(start(pool) if start else asyncio.sleep(0))
        try:
            if training:
                queue.resume()
            await guard
            from roundhouse.api.app import create_app, create_runner_app, with_short_cut
            from roundhouse.api.http.listener import Listener
            from roundhouse.api.openai.batches import execute

            app = create_app(
                pool, traffic, queue, bulk, guard.result(), self.stop, partial(declared.reread, config, named)
            )
            self._listener = Listener(with_short_cut(app, pool), config.drain_timeout, config.tls_cert, config.tls_key)
            if ports:
                bulk.resume()
            if ports and config.rwkv_port:
                runner = create_runner_app(pool, traffic, guard.result(), next(iter(named), None), self.stop)
                await ports.open("--rwkv-port", {"RWKV-Runner's API": config.rwkv_port}, runner)
            if not self._stopping.is_set():
                await self._listener.listen(bound)
        finally:
            starting.cancel()
            await bulk.close()
            if ports:
                await ports.close()
            await queue.close()
            await traffic.close()
            await pool.close()
        if starting.done() and not starting.cancelled():
            starting.result()

    async def _guard(self) -> Any:
        await asyncio.to_thread(import_module, "roundhouse.api.app")
        from roundhouse.api.http.access import Guard

        config = self._config
        access = AccessOptions(
            token=self._record.token,
            api_key=config.api_key,
            admin_key=config.admin_key,
            rate_limit=config.rate_limit,
            public=not is_loopback(self._record.host),
            allowed_hosts=config.allowed_hosts,
            allowed_origins=config.allowed_origins,
        )
        return Guard(self._instance.database, access)

    def stop(self) -> None:
        """Take no new connection, and let the requests under way finish. Asked twice, stop at once."""
        if self._listener:
            self._listener.should_exit, self._listener.force_exit = True, self._stopping.is_set()
        if not self._stopping.is_set():
            log.info("Stopping once the open requests have ended")
        self._stopping.set()

    async def _start_models(self, pool: Pool, named: Mapping[str, str], quiet: bool, strict: bool) -> None:
        changes = declared.changes_of(self._config, named)
        loads = {name: pool.change(name, change) for name, change in changes.items()}
        loads |= {
            name: pool.load(name) for name, each in pool.names.items() if each.settings.pinned and name not in loads
        }
        for name in loads:
            pool.names[name].required = True
        url = url_of(self._config, self._record.port)
        log.info("Listening on %s", url)
        with Bars() as bars:
            while loads and (await asyncio.wait(loads.values(), timeout=0.1))[1]:
                for name in loads.keys() & pool.names.keys():
                    if not quiet and (progress := status.progress_of(pool, pool.names[name])):
                        bars.update(f"{name}: {progress.task}", progress.done, progress.total)
        errors = [error for load in loads.values() if (error := load.exception())]
        if (errors and strict) or (
            (named or any(each.on_command_line for each in self._config.models.values()))
            and len(errors) == len(loads)
            and not any(pool.names[name].record for name in loads.keys() & pool.names.keys())
        ):
            self.stop()  # most likely a typing mistake, which a server that sits there would hide
            raise errors[-1]
        for name, change in changes.items():
            if not loads[name].exception() and (version := pool.current(name)) and _is_swapped(change, version):
                log.warning("%s stays as it was swapped, on %s. 'roundhouse swap' changes that", name, version.source)
        if not errors:
            log.info("Ready. OpenAI clients use the base URL %s/v1", url)

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        before = {
            number: signal.signal(number, lambda *_: loop.call_soon_threadsafe(self.stop)) for number in STOP_SIGNALS
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _is_swapped(declared: Change, version: Version) -> bool:
    return sources.model_of(declared.source or "") not in (sources.model_of(version.source), version.adapter)


def _take_instance(database: Database, asked: str | None, port: int) -> Instance:
    if instance := Instance.take(database, asked or "default"):
        return instance
    if (holder := daemon.holder_of(database.home, asked or "default")) and holder.temporary:
        raise RoundhouseError("A roundhouse command is at work with no server. Start the server once it has ended.")
    if not asked and (instance := Instance.take(database, str(port))):
        log.warning(
            "Another server holds the instance 'default', so this one takes '%s', which has its own names", port
        )
        return instance
    raise RoundhouseError(f"Another server holds the instance {asked or port!r}. Stop it, or give another --instance.")


def _check_certificate(config: Config) -> None:
    import ssl

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.tls_cert or "", config.tls_key, password="")
    except OSError as error:
        raise InvalidRequest(
            f"--tls-cert and --tls-key must be PEM files, with a key that has no password: {error.strerror or error}."
        ) from None
