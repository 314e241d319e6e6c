"""`longctx serve`: the socket, the HTTP server's thread and the model's."""

import logging
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from pydantic import Field, PositiveInt

from longctx.config.settings import Settings
from longctx.errors import ConfigError, ResourceError
from longctx.serving.access import Access
from longctx.serving.service import Service, ServiceConfig, open_service
from longctx.serving.signals import handling
from longctx.system.extras import import_extra

log = logging.getLogger(__name__)

_GRACE_SECONDS = 5  # for the last responses to reach their clients


class ServerConfig(Settings):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, lt=2**16)] = 8000
    access: Access = Access()
    served_name: str | None = None  # None is the MODEL as it was given
    max_requests: PositiveInt = 64
    max_body: PositiveInt = 32 * 2**20


def serve(checkpoint: str | None, overrides: Sequence[str], settings: ServiceConfig, config: ServerConfig) -> None:
    """Answer requests until SIGINT or SIGTERM."""
    for package in ("fastapi", "uvicorn", "llguidance", "prometheus_client"):
        import_extra(package, "serve", "longctx serve")
    with listen(config) as listener, open_service(checkpoint, overrides, settings) as service:
        scheduler = service.scheduler
        # The model stays in the thread that loaded it. In another, OpenMP would keep a second pool of threads.
        with handling([signal.SIGINT, signal.SIGTERM], scheduler.stop), http_server(service, listener, config) as url:
            log.info("Serving %s at %s", config.served_name or service.name, url)
            scheduler.run()


def listen(config: ServerConfig) -> socket.socket:
    """This comes before the model is loaded, so that a port in use is reported at once."""
    if not config.host:
        raise ConfigError("--host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for every network.")
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        address = socket.getaddrinfo(config.host, config.port, family, socket.SOCK_STREAM)[0][4]
        config.access.check_address(str(address[0]))
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        raise ResourceError(
            f"Cannot listen on {config.host}, port {config.port}: {error.strerror}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token goes out as soon as it is made
    return listener


@contextmanager
def http_server(service: Service, listener: socket.socket, config: ServerConfig) -> Iterator[str]:
    """Run uvicorn in a thread of its own, and yield the base URL. Nothing is generated unless the scheduler runs."""
    import uvicorn

    from longctx.serving.app import create_app

    name = config.served_name or service.name
    access = config.access.model_copy(update={"hosts": (*config.access.hosts, config.host.lower())})
    app = create_app(service, name=name, access=access, max_requests=config.max_requests, max_body=config.max_body)
    server = uvicorn.Server(
        uvicorn.Config(app, lifespan="off", ws="none", log_level="error", timeout_graceful_shutdown=_GRACE_SECONDS)
    )
    host, port = listener.getsockname()[:2]
    thread = threading.Thread(target=server.run, args=([listener],), name="http")
    thread.start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    finally:
        server.should_exit = True
        thread.join()
