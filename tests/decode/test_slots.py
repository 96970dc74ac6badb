import numpy as np
import pytest

from ring_jax.decode.sampler import Rules, generate
from ring_jax.decode.slots import Slots, generate_all
from ring_jax.model.experts import Routing
from ring_jax.model.weights import load_decoder
from ring_jax.settings.experts import Experts
from tests import tiny


@pytest.mark.parametrize("mesh", [None, pytest.param({"fsdp": 2, "tensor": 2}, marks=pytest.mark.slow)], ids=str)
def test_rows_that_come_and_go_write_what_each_would_alone(base, mesh):
    model, rng, stops = load_decoder(base, Experts(), tiny.on(mesh)), np.random.default_rng(0), range(2, 30)
    prompts = [rng.integers(2, tiny.VOCAB, length).tolist() for length in (1, 64, 65, 150, 7, 66, 30, 129)]
    bonuses = [{int(rng.integers(30, tiny.VOCAB)): 20.0 * (number % 2)} for number in range(len(prompts))]
    expected = generate(model, prompts, 12, Rules.of(stops, routing=Routing.BASIC), bonuses=bonuses)
    assert len({*map(len, expected)}) > 2

    slots, waiting, inside, written = Slots(model, stops, 3, 162), [*range(len(prompts))], {}, {}
    slots.enter(0, prompts[3], 12)  # It leaves early, and another takes its place.
    slots.step(2)
    slots.leave(0)
    while waiting or inside:
        if waiting and (free := {0, 1, 2} - inside.keys()):
            inside[slot := min(free)] = number = waiting.pop()
            slots.enter(slot, prompts[number], 12, bonuses[number])
        for slot, (tokens, ended) in enumerate(slots.step(int(rng.integers(1, 4)))):
            if slot in inside and ended:
                written[inside.pop(slot)] = tokens
                slots.leave(slot)
    assert [written[number] for number in range(len(prompts))] == expected


def test_prompts_that_open_alike_are_read_once_and_answered_as_they_are_apart(base, monkeypatch):
    model, rng, stops = load_decoder(base, Experts(), tiny.on()), np.random.default_rng(0), range(2, 30)
    long, other = rng.integers(2, tiny.VOCAB, (2, 150)).tolist()
    prompts = [long[:40], long, long, long[:100], [*long[:99], *other[:30]], other[:1], other[:66], long[:7]]
    bonuses = [{int(rng.integers(30, tiny.VOCAB)): 20.0 * (number % 2)} for number in range(len(prompts))]
    expected = generate(model, prompts, 12, Rules.of(stops, routing=Routing.BASIC), bonuses=bonuses)
    known, enter = [], Slots.enter
    monkeypatch.setattr(Slots, "enter", lambda *given: (known.append(given[-1]), enter(*given)))
    assert generate_all(model, stops, prompts, bonuses, 12, 3) == expected
    assert known == [0, 39, 149, 99, 99, 0, 0, 0]
