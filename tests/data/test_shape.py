from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import markup
from ring_jax.data.shape import UnitShape

UNITS = [Unit("Orvale", f"{start} is mined here.") for start in ("Salt", "Tin", "Moss")]


def test_a_near_copy_is_reported_and_lengthens_no_search(chat, capsys):
    twins = [Unit("Orvale", "quiet ferry " * 40 + end) for end in ("at dawn.", "at dusk.")]
    assert UnitShape.measure(chat, UNITS + twins).opening_tokens == UnitShape.measure(chat, UNITS).opening_tokens
    assert "About 1 of the units" in capsys.readouterr().err


def test_the_last_unit_of_a_large_corpus_counts_too(chat):
    last = Unit("A very long title " * 5, "And long content. " * 9)
    shape = UnitShape.measure(chat, [Unit("", f"Line {number}.") for number in range(9000)] + [last])
    assert shape.longest_block == len(chat.encode(markup.retrieval_block(last)))
    assert shape.longest_opening > len(chat.encode(last.title)) + shape.opening_tokens
    assert shape.opening_tokens > len(chat.encode("Line 899"))


def test_a_large_corpus_keeps_an_opening_that_tells_its_units_apart(chat):
    start = "Invoice from the harbour office, number"
    units = [Unit("Invoices", f"{start} {number}.") for number in range(10_000, 15_000)]
    assert UnitShape.measure(chat, units).opening_tokens >= len(chat.encode(f"{start} 10000"))
