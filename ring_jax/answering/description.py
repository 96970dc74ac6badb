"""What a run says of itself, to a greeting or to a question about what it knows."""

import dataclasses
import re
from collections.abc import Callable, Sequence

import numpy as np

from ring_jax.answering.library import Library
from ring_jax.answering.memory import Memory
from ring_jax.answering.records import Answer
from ring_jax.answering.rehearsal import recited, rehearse

_TITLES, _LONGEST_TITLE, _QUESTIONS = 6, 60, 3
# A request asks for this if it has one of the first words, and none that is outside the two lists.
_SIGNS = frozenset(
    """hi hello hey howdy greetings morning afternoon evening 你好 您好 help know ask you yourself your documents docs
    document corpus files topics subjects""".split()  # noqa: SIM905
)
_FILLING = frozenset(
    """a about all an and answer any are available can contain could cover covered describe do does good have how i in
    is it kind kinds knowledge learned list loaded me my of on overview please questions s should show sort tell the
    there these things this those to trained were what which who with""".split()  # noqa: SIM905
)


def asks_for_description(request: str) -> bool:
    words = set(re.findall(r"\w+", request.casefold()))
    return not words.isdisjoint(_SIGNS) and words <= _SIGNS | _FILLING


@dataclasses.dataclass(frozen=True)
class Overview:
    documents: int
    titles: list[str]
    """Of some of them."""
    questions: list[str]
    """A few to try. Those that the run answers come first."""


def overview(library: Library, ask: Callable[[Sequence[str]], Sequence[Answer]] | None = None) -> Overview:
    """The titles are recited and verified, like any passage, so none is of a document that has been forgotten."""
    each = -(-_TITLES // len(library.memories))
    titles = [*dict.fromkeys(name for memory in library.memories for name in _names(memory, each))][:_TITLES]
    subjects = dict.fromkeys(title.rpartition(" > ")[2][:_LONGEST_TITLE] for title in titles)
    questions = [one if one.endswith(("?", "？")) else f"Tell me about {one}" for one in subjects]
    answers = sorted(ask(questions), key=lambda one: one.declined) if ask and questions else []
    count = sum(len(catalog.ids) for catalog in library.catalog.by_name.values())
    return Overview(count, titles, [one.question for one in answers[:_QUESTIONS]])


def description(library: Library) -> str:
    count, names, _ = dataclasses.astuple(overview(library))
    quoted = [f'"{name[:_LONGEST_TITLE]}{"..." if name[_LONGEST_TITLE:] else ""}"' for name in names]
    listed = f"{', '.join(quoted[:-1])} and {quoted[-1]}" if len(quoted) > 1 else "".join(quoted)
    examples = f"{':' if len(names) == count else ', such as'} {listed}" if names else ""
    return f"I answer questions from {count:,} document{'s' if count > 1 else ''}{examples}."


def _names(memory: Memory, count: int) -> list[str]:
    if memory.directory is None:
        units = rehearse(memory, count, seed=0)
    else:
        firsts = np.flatnonzero(memory.directory.opens)
        units = recited(memory, firsts[:: max(len(firsts) // count, 1)][:count])
    return [unit.title or str(memory.catalog.source(unit)) for unit in units]
