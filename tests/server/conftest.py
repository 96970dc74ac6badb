import contextlib
import shutil
import socket
import threading
import types

import jax
import pytest

from ring_jax import loading
from ring_jax.run.manifest import FORMAT_VERSION
from ring_jax.server.access import Access
from ring_jax.server.connections import server_for
from ring_jax.server.current import Current
from ring_jax.server.engine import Engine
from ring_jax.server.limits import Limits
from ring_jax.server.routes import application
from tests.run.store_run import STORED


@pytest.fixture(scope="session")
def listening():
    @contextlib.contextmanager
    def listening(engine, access, port=0):
        with socket.create_server(("127.0.0.1", port)) as listener:
            server = server_for(application(engine, access, "docs"))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True
                thread.join()

    return listening


@pytest.fixture(scope="module")
def _fewer_shapes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ring_jax.decode.recital._STEADY_ON_A_CPU", (16,))
        yield


@pytest.fixture(scope="module")
def served(tmp_path_factory, listening, _fewer_shapes):
    """The stored run of the default recipe. Its tiny reader judges nothing well, so it always quotes."""
    folder, first = tmp_path_factory.mktemp("served"), jax.devices()[:1]
    shutil.unpack_archive(STORED / f"format{FORMAT_VERSION}.zip", folder)
    changes = {"search": {"threshold": 0, "decline": False, "max_general_tokens": 24}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda *_: first)
        plain, steady = (
            loading.opened(folder / "default", None, folder / "base", changes, one) for one in (False, True)
        )
    engine = Engine(Current(steady), Limits(slots=3, queue=12, context=256))
    with contextlib.closing(engine), listening(engine, Access()) as url:
        yield types.SimpleNamespace(url=url, engine=engine, ring=plain, run=folder / "default")
