"""Knowledge Experts that were trained together, with all that is needed to ask them."""

import dataclasses

from ring_jax.corpus.store.catalogs import Catalogs
from ring_jax.data.chat import Chat
from ring_jax.data.directory import Directory
from ring_jax.data.shape import UnitShape
from ring_jax.model.decoder import Decoder
from ring_jax.model.index import Index
from ring_jax.model.merging import Rows
from ring_jax.model.reader import Reader


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    model: Decoder
    chat: Chat
    catalog: Catalogs
    shape: UnitShape
    batch: int
    """How many sequences are decoded at once."""
    index: Index | None = None
    directory: Directory | None = None
    """An addressed memory has both of these. Any other is searched by its units' openings."""
    shared_rows: Rows | None = None
    """Router rows that tell its experts from those of earlier memories."""
    reader: Reader | None = None

    @property
    def has_single_pass(self) -> bool:
        return self.directory is None or not self.directory.by_row
