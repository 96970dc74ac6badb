"""The mask rule and the jnp reference, against oracles that share no code with them."""

import functools
import itertools

import jax
import numpy as np
import pytest

from pallas_kernels.reference import dual_causal_mask, reference_attention


def sees(segment, is_context, query, key, sealed, shared_prefix):
    if segment[query] == 0 or segment[key] == 0:
        return False
    if key < shared_prefix and key <= query:
        return True
    if segment[query] != segment[key]:
        return False
    if not is_context[query]:
        return is_context[key] or key <= query
    if sealed:
        return is_context[key] and key <= query
    return key <= query


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize("shared_prefix", [0, 2])
def test_mask_matches_a_python_loop_on_every_row_of_four_tokens(sealed, shared_prefix):
    rows = list(itertools.product(itertools.product(range(3), repeat=4), itertools.product([False, True], repeat=4)))
    expected = [[[sees(*row, q, k, sealed, shared_prefix) for k in range(4)] for q in range(4)] for row in rows]
    segment_ids, is_context = map(np.array, zip(*rows, strict=True))
    actual = dual_causal_mask(segment_ids, is_context, sealed=sealed, shared_prefix=shared_prefix)
    np.testing.assert_array_equal(actual, expected)
    positions = np.random.default_rng(0).integers(0, 5, segment_ids.shape)
    for window in (1, 3, 2**31 - 1):
        near = [[[abs(q - k) < window for k in row] for q in row] for row in positions.tolist()]
        rule = {"sealed": sealed, "shared_prefix": shared_prefix, "window": window, "positions": positions}
        np.testing.assert_array_equal(dual_causal_mask(segment_ids, is_context, **rule), np.logical_and(expected, near))


def test_a_window_over_plain_text_is_that_of_jax():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 13, 2, 8), np.float32)
    actual = jax.jit(reference_attention)(q, k, v, np.ones((1, 13), int), np.zeros((1, 13), bool), window=4)
    local = jax.jit(functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(3, 0)))
    np.testing.assert_allclose(actual, local(q, k, v), atol=1e-5)


def test_sealed_attention_is_causal_attention_with_the_context_first():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 12, heads, 8), np.float32) for heads in (4, 2, 2))
    actual = jax.jit(reference_attention)(q, k, v, np.ones((1, 12), int), np.arange(12)[None] >= 5)
    causal = jax.nn.dot_product_attention(*(np.roll(x, -5, axis=1) for x in (q, k, v)), is_causal=True)
    np.testing.assert_allclose(actual, np.roll(causal, 5, axis=1), atol=1e-5)
