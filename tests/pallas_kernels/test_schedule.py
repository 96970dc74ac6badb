"""The schedule against the tiles of the full mask."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels.mask import MaskRule, tokens_of
from pallas_kernels.reference import dual_causal_mask
from pallas_kernels.schedule import list_tiles, needed_tiles

LENGTH, BLOCK = 32, 4
BLOCKS = LENGTH // BLOCK
RULES = [MaskRule(sealed, shared_prefix) for sealed in (True, False) for shared_prefix in (0, 6)]


@functools.partial(jax.jit, static_argnums=(2, 3))
def scheduled(segment_ids, is_context, rule, block=BLOCK, **near):
    return needed_tiles(tokens_of(segment_ids[None], is_context[None], **near), rule, block)[0]


@functools.partial(jax.jit, static_argnums=2)
def occupied(segment_ids, is_context, rule, **near):
    mask = dual_causal_mask(segment_ids[None], is_context[None], **dataclasses.asdict(rule), **near)
    return mask.reshape(BLOCKS, BLOCK, BLOCKS, BLOCK).any((1, 3))


@pytest.mark.parametrize("rule", RULES, ids=str)
@given(seed=st.integers(0, 2**32))
def test_never_skips_an_occupied_tile(rule, seed):
    rng = np.random.default_rng(seed)
    # Runs of ids that recur in any order, so that some tiles are empty and others hang on one pair of tokens.
    ids = rng.choice([-(2**31), -3, 0, 0, 1, 2, 5, 9, 2**31 - 1], LENGTH).astype(np.int32)
    row = np.repeat(ids, rng.integers(1, 5, LENGTH))[:LENGTH], rng.random(LENGTH) < rng.random()
    for near in ({}, {"window": rng.integers(1, 9), "positions": rng.integers(0, 40, (1, LENGTH))}):
        assert not (occupied(*row, rule, **near) & ~scheduled(*row, rule, **near)).any()


@pytest.mark.parametrize("rule", RULES, ids=str)
@given(seed=st.integers(0, 2**32), prefix_id=st.sampled_from([-1, 1, 99]))
def test_is_exact_off_the_diagonal_for_packed_rows(rule, seed, prefix_id):
    rng = np.random.default_rng(seed)
    # Runs 0, 1, 2, 3, ... are the first example's target and context, then the second's, and so on.
    run = np.repeat(np.arange(LENGTH), rng.integers(0, 12, LENGTH))[:LENGTH]
    segment_ids, is_context = (run // 2 + 1).astype(np.int32), run % 2 == 1
    segment_ids[: rule.shared_prefix], is_context[: rule.shared_prefix] = prefix_id, False
    segment_ids[LENGTH - rng.integers(12) :] = 0
    places, example = np.arange(LENGTH), np.where(np.arange(LENGTH) < rule.shared_prefix, -1, run // 2)
    positions = places - np.searchsorted(example, example) + rule.shared_prefix * (example >= 0)
    for near in ({}, {"window": rng.integers(1, 16), "positions": positions[None]}):
        expected = occupied(segment_ids, is_context, rule, **near) | np.eye(BLOCKS, dtype=bool)
        np.testing.assert_array_equal(scheduled(segment_ids, is_context, rule, **near), expected)


@pytest.mark.parametrize(
    ("example_length", "target_length", "sealed", "window", "tiles"),
    [
        (4096, 4096, True, None, 36),
        (4096, 2048, True, None, 36),
        (4096, 2048, False, None, 52),
        (1024, 512, True, None, 12),
        (256, 64, True, None, 8),
        (4096, 4096, True, 512, 15),
    ],
)
def test_tiles_visited_of_the_64_in_a_row_of_4096(example_length, target_length, sealed, window, tiles):
    example, offset = np.divmod(np.arange(4096), example_length)
    assert scheduled(example + 1, offset >= target_length, MaskRule(sealed, 0), 512, window=window).sum() == tiles


def test_lists_tiles_by_outer_block_across_rows():
    schedule, steps = list_tiles(np.array([[[1, 1], [0, 1]], [[1, 0], [1, 1]]], bool))
    assert schedule.outer[:steps].tolist() == [0, 0, 1, 2, 3, 3]
    assert schedule.inner[:steps].tolist() == [0, 1, 1, 2, 2, 3]
    assert [i for i in range(steps) if schedule.opens(i)] == [0, 2, 3, 4]
    assert [i for i in range(steps) if schedule.closes(i, steps)] == [1, 2, 3, 5]
