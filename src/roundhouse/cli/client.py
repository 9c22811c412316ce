"""How commands reach the server on a port, or, if none runs, one that lasts for a single command."""

import contextlib
import http.client
import json
import logging
import os
import secrets
import select
import socket
import ssl
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from roundhouse.cli.config import Config, read_config
from roundhouse.cli.display import Bars
from roundhouse.core.errors import RoundhouseError, Unavailable, from_code
from roundhouse.store import daemon
from roundhouse.store.database import Database
from roundhouse.store.home import Home
from roundhouse.store.instance import Instance


class Client:
    def __init__(self, server: daemon.Daemon, timeout: float | None = None) -> None:
        self.server, self._timeout = server, timeout
        self._kept: dict[int, http.client.HTTPConnection] = {}  # by thread

    def call(self, method: str, path: str, body: object = None) -> Any:
        """The answer's JSON, with progress shown on the way. A query must be encoded already."""
        path, mark, query = path.partition("?")
        query = quote(query, "=&%+")
        headers = {"Authorization": f"Bearer {self.server.token}", "Accept": "application/x-ndjson"}
        try:
            with contextlib.closing(self._connect()) as connection, Bars() as bars:
                connection.request(
                    method, quote(path) + mark + query, None if body is None else json.dumps(body), headers
                )
                for line in connection.getresponse():
                    answer = json.loads(line)
                    if answer.keys() == {"error"}:
                        raise from_code(*(answer["error"][key] for key in ("code", "message", "param")))
                    if answer.keys() != {"progress"}:
                        return answer
                    bars.update(**answer["progress"])
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            raise Unavailable(f"The server on port {self.server.port} does not answer: {error}.") from None
        raise Unavailable(f"The server on port {self.server.port} ended before it answered.")

    def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> tuple[int, Any, http.client.HTTPMessage]:
        """The status, the JSON and the headers. Each thread keeps its connection, until `hang_up`."""
        headers = {"Authorization": f"Bearer {self.server.token}", **headers}
        connection = self._kept.get(thread := threading.get_ident()) or self._kept.setdefault(thread, self._connect())
        try:
            if connection.sock and select.select([connection.sock], [], [], 0)[0]:
                connection.close()  # the server has closed it as idle; the request opens another
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read()), response.headers
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            raise Unavailable(f"The server on port {self.server.port} does not answer: {error}.") from None

    def hang_up(self) -> None:
        for connection in list(self._kept.values()):
            with contextlib.suppress(OSError, AttributeError):
                connection.sock.shutdown(socket.SHUT_RDWR)

    def _connect(self) -> http.client.HTTPConnection:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.server.host, self.server.host)
        if not self.server.certificate:
            return http.client.HTTPConnection(host, self.server.port, self._timeout)
        # The certificate is for the name that others use, so it is trusted as itself rather than by this address.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.server.certificate)
        context.check_hostname, context.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
        return http.client.HTTPSConnection(host, self.server.port, timeout=self._timeout, context=context)


def running(port: int | None) -> daemon.Daemon:
    home, port = Home.find(), read_config({"port": port}).port
    if server := daemon.find(home, port):
        return server
    others = daemon.running_ports(home)
    hint = (
        f"There is one on {', '.join(map(str, others))}: add --port."
        if others
        else "Start one with 'roundhouse serve'."
    )
    raise Unavailable(f"No server runs on port {port}. {hint}")


def instance_of(database: Database, port: int | None) -> str:
    """The port of a stopped second server still names its instance."""
    config = read_config({"port": port})
    if server := daemon.find(database.home, config.port):
        return server.instance
    named = port is not None and database.query("SELECT 1 FROM names WHERE instance = ?", str(port))
    return config.instance or (str(port) if named else "default")


@contextlib.contextmanager
def connect(port: int | None, *, training: bool = False) -> Iterator[Client]:
    """Only a temporary server that is for `training` works on the open jobs."""
    config, database = read_config({"port": port}), Database(Home.find())
    name = instance_of(database, port)
    holder = daemon.holder_of(database.home, name)
    if server := daemon.find(database.home, config.port) or (holder if holder and holder.temporary else None):
        yield Client(server)
    elif instance := Instance.take(database, name):
        with _temporary(config, instance, training) as client:
            yield client
    else:
        running(port)
        raise RoundhouseError("Another command is using this instance. Try again when it has ended.")


@contextlib.contextmanager
def _temporary(config: Config, instance: Instance, training: bool) -> Iterator[Client]:
    from roundhouse.cli.server.process import Server
    from roundhouse.core.system.lifetime import run_loop

    logging.getLogger("roundhouse.pool").setLevel(logging.CRITICAL)  # the command reports its own error
    with socket.create_server(("127.0.0.1", 0)) as bound:
        address, token = ("127.0.0.1", bound.getsockname()[1]), secrets.token_urlsafe(32)
        record = daemon.Daemon(*address, instance.name, os.getpid(), 0, token, temporary=True)
        private = replace(config, admin_key=token, drain_timeout=0, tls_cert=None, tls_key=None)
        server = Server(private, instance, record)
        thread = threading.Thread(
            target=run_loop, args=[server.serve(bound, training=training, lasting=False)], daemon=True
        )
        with daemon.owning(instance.database.home, record):
            thread.start()
            try:
                yield Client(record)
            finally:
                server.stop()
                thread.join()
                instance.release()
