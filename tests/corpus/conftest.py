import itertools

import pytest

from ring_jax.corpus import readers
from ring_jax.corpus.prepare import prepare
from ring_jax.settings.data import DataSettings


@pytest.fixture
def prepared(tmp_path):
    """Saves files by name in a new folder, and prepares it."""
    numbers = itertools.count()

    def prepare_files(files, mapped=None, **settings):
        folder, skipped = tmp_path / f"docs{next(numbers)}", readers.Skipped()
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        own = DataSettings(**settings)
        documents = readers.read_documents(folder, mapped, skipped=skipped)
        return prepare(documents, f"{folder}-data", settings=own, provenance=vars(skipped))

    return prepare_files


@pytest.fixture
def units(prepared):
    """The title and content of each unit of one file."""
    return lambda name, text, **settings: [(one.title, one.content) for one in prepared({name: text}, **settings).units]
