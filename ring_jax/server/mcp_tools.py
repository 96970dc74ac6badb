"""A run's `search` and `ask`, as tools of the Model Context Protocol."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Annotated, Any

import pydantic
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from ring_jax.errors import RingError, require
from ring_jax.ring import Ring
from ring_jax.server.current import Current
from ring_jax.server.limits import MOST_PASSAGES

_READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_OF_AN_ANSWER = ("answer", "declined", "confidence", "citations")


def tools_of(current: Current, name: str) -> MCPServer:
    instructions = f"Looks things up in the documents of {name!r}. Prefer `search`, and read the passages yourself."
    server, lock = MCPServer(name, instructions=instructions, log_level="WARNING"), threading.Lock()

    @contextlib.contextmanager
    def asking() -> Iterator[Ring]:
        try:
            with lock:
                current.refresh()
                require(not current.is_outdated, f"The run has changed or is gone. {current.fault}")
                yield current.ring
        except RingError as error:
            raise ToolError(str(error)) from None

    @server.tool(annotations=_READS)
    def search(question: str, top: Annotated[int, pydantic.Field(ge=1, le=MOST_PASSAGES)] = 4) -> dict[str, Any]:
        """Finds the passages of the documents that best match a question, word for word, each with its source."""
        with asking() as ring:
            return {"passages": [*map(dataclasses.asdict, ring.search(question, top))]}

    @server.tool(annotations=_READS)
    def ask(question: str) -> dict[str, Any]:
        """Has a small model answer from the documents, or decline. Check its answer against the passages it cites."""
        with asking() as ring:
            answer = ring.ask(question).to_json()
        return {name: answer[name] for name in _OF_AN_ANSWER}

    return server
