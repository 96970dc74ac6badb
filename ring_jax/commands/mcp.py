"""`ring mcp`."""

import importlib.util
from collections.abc import Sequence

from etils import epath

from ring_jax import loading
from ring_jax.errors import require
from ring_jax.server.current import Current
from ring_jax.settings.bindings import read_bindings


def mcp(
    run: epath.PathLike,
    *,
    stage: str | None = None,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> None:
    """Serves one client on standard input and output, until that closes them."""
    require(importlib.util.find_spec("mcp"), "This needs an extra: pip install 'ring-jax[mcp]'")
    from ring_jax.server.mcp_tools import tools_of

    ring = loading.opened(run, stage, base, read_bindings(gin_files, gin_params).changes)
    tools_of(Current(ring, stage, warm=False), epath.Path(run).name or "ring").run("stdio")
