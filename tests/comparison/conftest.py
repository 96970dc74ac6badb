import pytest

from ring_jax.comparison.parts.readers import Prompted
from ring_jax.model.weights import load_decoder
from ring_jax.settings.experts import Experts
from ring_jax.training.embedder import Encoder
from tests import tiny


@pytest.fixture(scope="session")
def reader(base, chat):
    return Prompted(load_decoder(base, Experts(), tiny.on()), chat, batch=8, limit=6, copy_bonus=0)


@pytest.fixture(scope="session")
def encoder(bert_folder):
    return Encoder.load(str(bert_folder), tiny.on().mesh)


@pytest.fixture
def peer(base_folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(base_folder).requires_grad_(False)
