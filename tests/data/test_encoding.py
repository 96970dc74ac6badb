import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from ring_jax.data.encoding import PATTERNS, by_words

PARTS = ["a", "b", "'s", "1", "12", ".", '"', " ", " ", " ", "  ", "\n", "\t", "\u00a0", "\u0301", "盐", "_"]
BYTES = functools.partial(pre_tokenizers.ByteLevel, add_prefix_space=False)
BY_WORDS = {
    "smollm": [pre_tokenizers.Digits(individual_digits=True), BYTES()],
    "qwen": [pre_tokenizers.Split(Regex(PATTERNS[0]), "isolated"), BYTES(use_regex=False)],
    "llama3": [pre_tokenizers.Split(Regex(PATTERNS[1]), "isolated"), BYTES(use_regex=False)],
}
WHOLE = {"uncut": [BYTES(use_regex=False)], "llama2": [pre_tokenizers.Metaspace(split=False)]}


@functools.cache
def encoders(kind):
    """It learns to join whatever its pre-tokenizer lets it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence((BY_WORDS | WHOLE)[kind])
    texts = [a + b + c for a in PARTS for b in PARTS for c in PARTS]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=800, show_progress=False))
    return tokenizer, by_words(tokenizer, json.loads(tokenizer.to_str()))


@pytest.mark.parametrize("kind", BY_WORDS | WHOLE)
@given(st.lists(st.sampled_from(PARTS), min_size=20, max_size=80).map("".join) | st.text())
def test_words_from_the_table_are_the_tokenizers_own_tokens(kind, text):
    tokenizer, encode = encoders(kind)
    assert encode(text) == tokenizer.encode(text).ids
    assert (encode.__name__ == "looked_up") == (kind in BY_WORDS)
