"""Where the default recipe keeps each unit: in which expert, and at which addresses. It holds no text.

A unit's tokens are cut into pieces of one length. Each piece has an address of its own, and is learned and recited
without the others. So a unit of any length is recited in the few steps that one piece takes.
"""

import dataclasses
import functools
import io
import json
import zipfile
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from jaxtyping import Bool, Int, Shaped

from ring_jax.console import doing
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.catalog import fingerprint_array, unit_fingerprint
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.text.markup import unescape
from ring_jax.data.chat import Chat
from ring_jax.errors import RingError
from ring_jax.model.address_table import AddressTable
from ring_jax.model.config import Architecture
from ring_jax.parallel import hosts

_UNITS_AT_ONCE = 4096
_BY_UNIT = ("experts", "lengths", "opens", "editions", "cuts", "fingerprints", "in_expert")


def unit_tokens(chat: Chat, unit: Unit) -> list[int]:
    return chat.encode(_spelled(unit))


def _spelled(unit: Unit) -> str:
    """The title on a line of its own, and then the content."""
    return f"{json.dumps(unit.title, ensure_ascii=False)[1:-1]}\n{unit.content}"


def unit_from(chat: Chat, tokens: Sequence[int]) -> Unit:
    title, _, content = chat.decode(tokens).partition("\n")
    return Unit(unescape(title), content)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Directory:
    experts: Int[np.ndarray, " unit"]
    """Counted from 1."""
    lengths: Int[np.ndarray, " unit"]
    """In tokens."""
    opens: Bool[np.ndarray, " unit"]
    """Whether it is the first of its document."""
    vocabulary: Int[np.ndarray, " tokens"]
    """The tokens that the corpus uses, sorted. Nothing else is recited, so training needs no other logits."""
    editions: Int[np.ndarray, " unit"]
    since: Int[np.ndarray, " tokens"]
    """The update that brought each unit and each token, or 0. A unit is recited from the tokens that it was learned
    among, so a new token cannot disturb it."""
    cuts: Int[np.ndarray, " unit"]
    """The length of its pieces."""
    fingerprints: Shaped[np.ndarray, " unit"]
    in_expert: Bool[np.ndarray, " unit"]
    """Whether its expert was trained on it. A unit that an update brought is in its addresses alone."""
    prompt: Int[np.ndarray, " length"]
    """The tokens that every piece follows."""
    piece_tokens: int
    """The most in a piece."""
    width: int = 0
    """Of an address. 0 is the base model's."""

    @classmethod
    def plan(cls, data: Prepared, chat: Chat, experts: int, piece_tokens: int, width: int) -> Self:
        """Each host tokenises a share of the units, on all its cores."""
        share = np.array_split(np.arange(len(data.units)), jax.process_count())[jax.process_index()].tolist()
        own, used = list[int](), set[int]()
        with doing("dividing the corpus among the experts", len(share), "units") as work:
            for first in range(0, len(share), _UNITS_AT_ONCE):
                for tokens in chat.encode_all([_spelled(data.units[i]) for i in share[first : first + _UNITS_AT_ONCE]]):
                    own.append(len(tokens))
                    used.update(tokens)
                work.done = len(own)
        shares = hosts.exchange([own, sorted(used)])
        lengths, used = np.concatenate([one for one, _ in shares]).astype(np.int32), used.union(*(x for _, x in shares))
        # Each expert takes a like number of tokens, in the corpus's order, so a document is seldom in two.
        chosen = 1 + (experts * (np.cumsum(lengths) - lengths / 2) // lengths.sum()).astype(np.int32)
        prompt = np.array(
            [chat.opening[0], chat.encode("\n")[-1]], np.int32
        )  # Attention needs a first token to rest on.
        # Units that were replayed have lost their places in their documents, so then none is favoured.
        opens = (np.diff(data.document_of, prepend=-1) != 0) & (not data.report["provenance"].get("replayed"))
        return cls(
            experts=chosen,
            lengths=lengths,
            opens=opens,
            vocabulary=np.array(sorted(used), np.int32),
            editions=np.zeros_like(lengths),
            since=np.zeros(len(used), np.int32),
            cuts=np.full_like(lengths, piece_tokens),
            fingerprints=fingerprint_array(map(unit_fingerprint, data.units)),
            in_expert=np.ones(len(lengths), bool),
            prompt=prompt,
            piece_tokens=piece_tokens,
            width=width,
        )

    def following(self, earlier: Self) -> Self:
        """As the next update of an earlier directory, whose tokens it takes on."""
        vocabulary, edition = (
            np.union1d(earlier.vocabulary, self.vocabulary),
            max(earlier.since.max(), earlier.editions.max(initial=0)) + 1,
        )
        since = np.full_like(vocabulary, edition)
        since[np.searchsorted(vocabulary, earlier.vocabulary)] = earlier.since
        editions = np.full_like(self.editions, edition)
        return dataclasses.replace(self, vocabulary=vocabulary, since=since, editions=editions, width=earlier.width)

    def joined(self, later: Self) -> Self:
        """With the units of a directory that follows this one."""
        units: Any = {name: np.concatenate([getattr(self, name), getattr(later, name)]) for name in _BY_UNIT}
        return dataclasses.replace(self, vocabulary=later.vocabulary, since=later.since, **units)

    def keeping(self, kept: np.ndarray) -> Self:
        """The units of a mask, or those with these numbers, in their order."""
        return dataclasses.replace(self, **{name: getattr(self, name)[kept] for name in _BY_UNIT})

    def spelling(self, tokens: np.ndarray) -> Self:
        """With no other token in its vocabulary. A recital then has fewer rivals, and stays as it was."""
        kept = np.isin(self.vocabulary, tokens)
        return dataclasses.replace(self, vocabulary=self.vocabulary[kept], since=self.since[kept])

    def allowed(self, pieces: Sequence[int], vocab: int) -> Bool[np.ndarray, "piece vocab"]:
        since = np.full(vocab, np.iinfo(np.int32).max)
        since[self.vocabulary] = self.since
        editions, places = np.unique(self.editions[self.owners[[*pieces]]], return_inverse=True)
        return (since <= editions[:, None])[places]

    @functools.cached_property
    def starts(self) -> Int[np.ndarray, " unit+1"]:
        """The number of each unit's first piece, and then how many there are."""
        return np.concatenate([[0], np.cumsum(-(-self.lengths // self.cuts))])

    @functools.cached_property
    def owners(self) -> Int[np.ndarray, " piece"]:
        return np.repeat(np.arange(len(self.lengths)), np.diff(self.starts))

    def pieces_of(self, unit: int) -> range:
        return range(self.starts[unit], self.starts[unit + 1])

    def span(self, piece: int) -> range:
        """Which of its unit's tokens a piece holds."""
        unit = self.owners[piece]
        first = (piece - self.starts[unit]) * self.cuts[unit]
        return range(first, min(first + self.cuts[unit], self.lengths[unit]))

    def address_table(self, arch: Architecture, mesh: Mesh) -> AddressTable:
        """Its tables are shapes."""
        index = AddressTable(len(self.owners), len(self.vocabulary), self.width or arch.embed, mesh)
        like = index.vocabulary.get_value()
        index.vocabulary.set_raw_value(
            jax.make_array_from_callback(like.shape, like.sharding, self.vocabulary.__getitem__)
        )
        return index

    def save(self, path: epath.Path) -> None:
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        np.savez(buffer := io.BytesIO(), **own)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(buffer.getvalue())

    @classmethod
    def load(cls, path: epath.Path) -> Self:
        return cls.load_with(path)[0]

    @classmethod
    def load_with(cls, path: epath.Path, *more: str) -> tuple[Self, list[np.ndarray]]:
        """And these other arrays, which were saved with it."""
        try:
            with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:
                own = {name: array if array.ndim else array.item() for name, array in stored.items()}
            others = [*map(own.pop, more)]
            own.setdefault("in_expert", np.ones(len(own["lengths"]), bool))
            return cls(
                **{field.name: own[field.name] for field in dataclasses.fields(cls) if field.name in own}
            ), others
        except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise RingError(f"{path} is missing or damaged. Restore it from a copy.") from error
