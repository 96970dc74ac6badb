"""The GPU's grouped product, interpreted, against a NumPy loop."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels.gpu.grouped import grouped_product


@jax.jit
def both_ways(x, matrices, groups, d_out):
    out, pull_back = jax.vjp(functools.partial(grouped_product, groups=groups, interpret=True), x, matrices)
    return out, *pull_back(d_out)


def arrays(rows):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in ((rows, 150), (4, 150, 140), (rows, 140))]


@pytest.mark.parametrize("rows", [5, 301])
@pytest.mark.parametrize("order", [np.sort, np.asarray], ids=["sorted", "scattered"])
def test_matches_a_loop_over_the_rows(rows, order):
    (x, matrices, d_out), groups = arrays(rows), order(np.random.default_rng(1).choice([-1, 0, 1, 3, 4], rows))
    expected = np.zeros_like(d_out), np.zeros_like(x), np.zeros_like(matrices)
    for row in np.flatnonzero((groups >= 0) & (groups < 4)):
        expected[0][row], expected[1][row] = x[row] @ matrices[groups[row]], matrices[groups[row]] @ d_out[row]
        expected[2][groups[row]] += np.outer(x[row], d_out[row])
    for ours, theirs in zip(both_ways(x, matrices, groups, d_out), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_tile_reads_only_the_matrices_that_its_rows_chose():
    """A product that was computed and then masked would spread these NaNs, since 0 * NaN is NaN."""
    (x, matrices, d_out), groups = arrays(301), np.repeat([0, 3, 1], [100, 156, 45])
    matrices[1:3] = np.nan
    out, dx, _ = both_ways(x, matrices, groups, d_out)
    assert np.isfinite(out[:256]).all() and np.isfinite(dx[:256]).all()
    assert np.isnan(out[256:]).all()
