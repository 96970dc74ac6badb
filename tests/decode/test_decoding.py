"""The cached decoders, against the plain forward pass."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, strategies

from ring_jax.decode.beams import find_openings
from ring_jax.decode.likelihood import log_likelihoods, logits
from ring_jax.decode.prefill import Prompts
from ring_jax.decode.sampler import Decoding, Rows, Rules, generate
from ring_jax.decode.stops import Endings
from ring_jax.model.decoder import causal
from ring_jax.model.experts import BASIC, NO_ROUTE, Routing
from ring_jax.model.weights import load_decoder
from ring_jax.settings.experts import Experts
from tests import tiny

PROMPTS = [[5, 6, 7], list(range(10, 50)), [9]]
NEVER = [tiny.VOCAB]
AFTER_THREE = Endings.of(["a"] * tiny.VOCAB, {"a": 2})


@functools.partial(jax.jit, static_argnames="routing")
def last_log_probs(model, tokens, routing, route=None):
    return jax.nn.log_softmax(model.logits(model(tokens, *causal(tokens), routing, route)[0]))[0, -1]


@pytest.fixture(scope="module")
def model(base):
    return tiny.perturb(load_decoder(base, Experts(layer_share=0.6), tiny.on()))


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 2, "expert": 2, "tensor": 2}], ids=str)
def test_cached_decoding_equals_the_full_forward_pass(base, mesh):
    one, many = (tiny.perturb(load_decoder(base, Experts(count=2), tiny.on(m))) for m in ({}, mesh))
    for prompt, output in zip(PROMPTS, generate(many, PROMPTS, 10, Rules.of(NEVER)), strict=True):
        assert len(output) == 10
        assert logits(one, prompt + output)[len(prompt) - 1 : -1].argmax(-1).tolist() == output


def test_a_row_ends_with_its_stop_token_and_streaming_changes_nothing(model):
    free = generate(model, PROMPTS, 10, Rules.of(NEVER))
    stop, seen = free[0][3], []
    stopped = generate(model, PROMPTS, 10, Rules.of([stop]), watch=seen.append)
    assert stopped == [row[: row.index(stop) + 1] if stop in row else row for row in free]
    assert len(seen) > 1


def test_a_row_that_enters_a_batch_in_progress_writes_what_it_would_alone(model):
    def rows(prompts):
        padded = Prompts.pad(prompts, model.execution.mesh, 64)
        return Rows(padded, np.full((2, 64 + 32), NO_ROUTE), np.array([10, 3], np.int32))

    decoding = Decoding(model, rows(PROMPTS[:2]), Rules(np.array(NEVER)), every=1)
    for step, outputs in enumerate(decoding):  # noqa: B007
        if step == 4:
            assert decoding.done.tolist() == [False, True]
            decoding.admit(rows(PROMPTS[1:]), np.array([False, True]))
    alone = generate(model, PROMPTS, 10, Rules.of(NEVER))
    assert outputs == [alone[0], alone[2][:3]]


SPELLINGS = ["", "a", "b", "ab", "aab", "ba", "c", "abac"]


@given(strategies.lists(strategies.integers(0, len(SPELLINGS) - 1), max_size=8))
def test_an_ending_is_reached_however_tokens_spell_it(tokens):
    wanted = {"aaba": 0, "bb": 2}
    endings = Endings.of(SPELLINGS, wanted)
    states = endings.start()
    for count, token in enumerate(tokens, 1):
        states = endings.step(states, np.array(token))
        written = {
            text: "".join(SPELLINGS[t] for t in tokens[: max(count - after, 0)]) for text, after in wanted.items()
        }
        assert bool(endings.reached(states)) == any(text in so_far for text, so_far in written.items())


def test_a_row_stops_on_the_device_at_a_text(model):
    free = generate(model, PROMPTS, 10, Rules.of(NEVER))
    spellings = [f"<{token}>" for token in range(tiny.VOCAB)]
    text = f"{free[0][2]}><{free[0][3]}>"
    stopped = generate(model, PROMPTS, 10, Rules.of(NEVER, endings=Endings.of(spellings, {text: 0})))
    assert stopped == [free[0][:4], *free[1:]]


def test_a_route_overrides_the_router(model):
    as_base = generate(model, PROMPTS, 10, Rules.of(NEVER, routing=Routing.BASIC))
    assert (
        generate(model, PROMPTS, 10, Rules.of(NEVER), routes=[[BASIC]] * 3)
        == as_base
        != generate(model, PROMPTS, 10, Rules.of(NEVER))
    )


@pytest.mark.parametrize("taking", [0, 1, 8, 9, 25, 32])
def test_an_expert_serves_a_wide_batch_however_many_rows_take_it(model, taking):
    prompts, chosen = [[5 + row, 6] for row in range(32)], np.random.default_rng(0).permutation(32) < taking
    basic, knowledge = (
        generate(model, prompts, 4, Rules.of(NEVER, routing=one)) for one in (Routing.BASIC, Routing.KNOWLEDGE)
    )
    assert np.any(np.not_equal(basic, knowledge), axis=1).mean() > 0.8
    mixed = generate(model, prompts, 4, Rules.of(NEVER), routes=chosen[:, None].astype(int).tolist())
    np.testing.assert_array_equal(mixed, np.where(chosen[:, None], knowledge, basic))


def test_only_a_row_that_opens_with_the_given_tokens_is_held_to_the_knowledge_expert(model):
    free = generate(model, PROMPTS, 10, Rules.of(NEVER))
    held = generate(model, PROMPTS, 10, Rules.of(NEVER, hold_after=free[0][:2]))
    assert held[1:] == free[1:]
    assert [held[0]] == generate(model, PROMPTS[:1], 10, Rules.of(NEVER), routes=[[NO_ROUTE] * 4 + [1]]) != free[:1]


def test_a_bonus_counts_in_its_own_row_until_its_token_is_written(model):
    bonuses = [{20: 50.0, 21: 100.0}, {}, dict.fromkeys(range(0, tiny.VOCAB, 3), 0.5)]
    for prompt, bonus, output in zip(
        PROMPTS, bonuses, generate(model, PROMPTS, 8, Rules.of(NEVER), bonuses=bonuses), strict=True
    ):
        for step, row in enumerate(logits(model, prompt + output)[len(prompt) - 1 : -1]):
            gains = [bonus.get(token, 0) * (token not in output[:step]) for token in range(len(row))]
            assert (row + gains).argmax() == output[step]


def test_samples_follow_the_tempered_distribution(model):
    drawn = [row[0] for row in generate(model, [[5, 6, 7]] * 1024, 1, Rules.of(NEVER, temperature=0.6, seed=1))]
    expected = jax.nn.softmax(logits(model, [5, 6, 7])[-1] / 0.6)
    np.testing.assert_allclose(np.bincount(drawn, minlength=tiny.VOCAB) / 1024, expected, atol=0.05)


def test_beams_match_a_beam_search_with_no_cache(model):
    opening, start, width = [3, 4], [8], 4
    prompts = [prompt + start for prompt in PROMPTS]
    found = find_openings(model, prompts, opening, start, width=width, steps=5, endings=AFTER_THREE)

    def next_log_probs(tokens, routing):
        return np.asarray(last_log_probs(model, np.array([tokens]), routing))

    for prompt, openings in zip(prompts[::2], found[::2], strict=True):
        beams = {(): 0.0}
        for _ in range(3):
            children = {}
            for beam, score in beams.items():
                search = next_log_probs([*prompt, *beam], Routing.LEARNED)
                memory = next_log_probs([*opening, *start, *beam], Routing.RECITE)
                children |= {(*beam, token): score + x for token, x in enumerate(search + memory)}
            beams = dict(sorted(children.items(), key=lambda child: -child[1])[:width])
        assert [one.tokens for one in openings] == list(beams)
        scores = [one.search_log_prob + one.memory_log_prob for one in openings]
        np.testing.assert_allclose(scores, list(beams.values()), atol=1e-3)
        searched = log_likelihoods(model, [(prompt, beam) for beam in beams])
        np.testing.assert_allclose([one.search_log_prob for one in openings], searched, atol=1e-3)


def test_beams_read_the_expert_that_the_routers_vote_for(base):
    one, many = (tiny.perturb(load_decoder(base, Experts(count=2), tiny.on(m))) for m in ({}, {"expert": 2, "fsdp": 2}))
    prompts = [[token, 8] for token in range(10, 18)]
    found = find_openings(many, prompts, [], [8], width=2, steps=1, endings=AFTER_THREE)
    assert {best.expert for best, _ in found} == {1, 2}
    tokens, start = np.array(prompts), np.array([[8]])
    votes = jax.jit(lambda model: model(tokens, *causal(tokens))[1].log_probs.mean(0))(one)[:, -1, 1:]
    for vote, (best, _) in zip(votes, found, strict=True):
        assert best.expert == 1 + vote.argmax()
        memory = last_log_probs(one, start, Routing.RECITE, np.full_like(start, best.expert))
        assert best.memory_log_prob == pytest.approx(float(memory[best.tokens[0]]), abs=1e-3)
