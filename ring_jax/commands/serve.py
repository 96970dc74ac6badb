"""`ring serve`."""

import contextlib
import importlib.util
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence

import jax
from etils import epath

from ring_jax import loading
from ring_jax.console import doing, never_silent, say
from ring_jax.errors import RingError, require
from ring_jax.server.current import Current
from ring_jax.server.engine import Engine
from ring_jax.server.limits import Limits
from ring_jax.settings.bindings import read_bindings

_NEEDED = ("prometheus_client", "pydantic", "starlette", "uvicorn")


def serve(
    run: epath.PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    allow_anyone: bool = False,
    allow_origins: Sequence[str] = (),
    bare: bool = False,
    slots: int = Limits.slots,
    queue: int = Limits.queue,
    context: int = Limits.context,
    stage: str | None = None,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> None:
    """Serves a run until SIGTERM or Ctrl-C, and then finishes the requests that it has taken.

    Args:
        api_key: what clients must send. The default is the variable RING_API_KEY.
        allow_anyone: serves other machines with no key.
        allow_origins: the web sites whose pages may call it from a browser.
        bare: a reply's text is the answer alone, without its passage and source.
        slots: with `queue` and `context`, the server's `Limits`. The other arguments are `load`'s.
    """
    require(all(map(importlib.util.find_spec, _NEEDED)), "Serving needs an extra: pip install 'ring-jax[serve]'")
    from ring_jax.server.access import KEY_VARIABLE, Access
    from ring_jax.server.connections import server_for
    from ring_jax.server.routes import application

    named = [allow_origins] if isinstance(allow_origins, str) else allow_origins
    origins = tuple(origin.strip().lower().removesuffix("/") for origin in named)
    access = Access((api_key or os.environ.get(KEY_VARIABLE, "")).strip() or None, allow_anyone, origins)
    access.require_safe_on(host)
    limits = Limits(slots, queue, context)
    with _bound(host, port) as listener:
        with never_silent():
            ring = loading.opened(run, stage, base, read_bindings(gin_files, gin_params).changes, steady=True)
            require(jax.process_count() == 1, "Serve on one host. For more, start a server on each.")
            with doing("compiling all that a request can need. The next start will be quicker"):
                engine = Engine(Current(ring, stage), limits)
            del ring  # Or it would outlast an update.
        with contextlib.closing(engine):
            app = application(engine, access, epath.Path(run).name or "ring", bare)
            server = server_for(app)
            if threading.current_thread() is threading.main_thread():
                # Having drained, uvicorn passes the signal on to this handler. The default would end in status 143.
                signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            with _explaining(host, port):  # Two that start together can both bind it.
                listener.listen()
            say(f"Serving {run} at http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
            server.run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """The port is taken first, so that a mistake shows at once. It refuses connections until the model is ready."""
    require(0 <= port < 2**16, "--port must be from 0 to 65535. 0 takes any free one.")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    with _explaining(host, port), contextlib.ExitStack() as on_failure:
        on_failure.enter_context(listener).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        on_failure.pop_all()
    return listener


@contextlib.contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RingError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port.") from None
