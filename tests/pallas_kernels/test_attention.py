"""The interpreted kernels against the jnp reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from pallas_kernels import dual_causal_attention
from pallas_kernels.reference import reference_attention

interpreted = functools.partial(dual_causal_attention, interpret=True, block_size=128)
KERNELS = {"tpu": interpreted, "gpu": functools.partial(dual_causal_attention, interpret=True, platform="gpu")}


def packed(length, *rows, prefix=0):
    """Segment ids and context flags for rows of (target length, context length) examples."""
    segment_ids, is_context = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
    for i, examples in enumerate(rows):
        start = prefix
        segment_ids[i, :prefix] = len(examples) + 1 if examples else 0
        for segment, (target, context) in enumerate(examples, 1):
            segment_ids[i, start : start + target + context] = segment
            is_context[i, start + target : start + target + context] = True
            start += target + context
    return segment_ids, is_context


def scattered(length):
    rng = np.random.default_rng(0)
    return rng.integers(-1, 4, (2, length)), rng.random((2, length)) < 0.5


def arrays(layout, heads=2, kv_heads=1, dim=8, dtype=jnp.float32):
    """Random q, k, v and output cotangent."""
    rng = np.random.default_rng(1)
    shapes = [(*layout[0].shape, n, dim) for n in (heads, kv_heads, kv_heads, heads)]
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def output_and_gradients(attention, inputs, layout, **options):
    @jax.jit
    def run(q, k, v, d_out, layout):
        out, pull_back = jax.vjp(lambda *qkv: attention(*qkv, *layout, **options), q, k, v)
        return out, *pull_back(d_out)

    return jax.device_get(run(*inputs, layout))


def assert_close(actual, expected, tolerance=1e-4):
    for name, a, e in zip(("out", "dq", "dk", "dv"), actual, expected, strict=True):
        np.testing.assert_allclose(a.astype(np.float32), e, atol=tolerance, rtol=0, equal_nan=False, err_msg=name)


PACKED = packed(397, [(20, 30), (150, 140), (40, 0)], [], [(97, 300)])
SHARED = packed(512, [(130, 120), (100, 151)], [], prefix=11)
SHARED_POSITIONS = np.tile(np.r_[:261, 11:262], (2, 1))
TWO_TILES = packed(150, [(30, 40), (35, 40)], [(40, 110)])


@pytest.mark.parametrize(
    ("layout", "shape", "options"),
    [
        pytest.param(PACKED, {"heads": 4, "kv_heads": 2, "dim": 16}, {}, id="sealed"),
        pytest.param(
            PACKED, {"heads": 3, "kv_heads": 1, "dim": 80}, {"sealed": False, "window": 33}, id="printed, window"
        ),
        pytest.param(
            SHARED,
            {"heads": 2, "kv_heads": 2, "dim": 128},
            {"shared_prefix": 11, "window": 70, "positions": SHARED_POSITIONS},
            id="shared prefix and window",
        ),
        pytest.param(scattered(300), {"dim": 64}, {"shared_prefix": 140}, id="scattered ids, long prefix"),
    ],
)
def test_matches_the_reference_and_leaves_padding_at_zero(layout, shape, options):
    inputs = arrays(layout, **shape)
    expected = output_and_gradients(reference_attention, inputs, layout, **options)
    for kernel in KERNELS.values():
        actual = output_and_gradients(kernel, inputs, layout, **options)
        assert_close(actual, expected)
        for result in actual:
            assert not result[layout[0] == 0].any()


@pytest.mark.parametrize("length", [1, 601])
def test_default_block_size_fits_any_length(length):
    layout = packed(length, [(length - length // 2, length // 2)])
    inputs = arrays(layout)
    actual = output_and_gradients(dual_causal_attention, inputs, layout, interpret=True)
    assert_close(actual, output_and_gradients(reference_attention, inputs, layout))


@pytest.mark.parametrize("interpret", [True, pltpu.InterpretParams()], ids=["quick", "bounds"])
def test_a_row_of_several_panels_and_a_group_of_several_teams(monkeypatch, interpret):
    monkeypatch.setattr("pallas_kernels.tpu.attention._PANEL_ELEMENTS", 2 * 128 * 128)
    monkeypatch.setattr("pallas_kernels.tpu.attention._TEAM_ELEMENTS", 2 * 128 * 128)
    layout = packed(300, [(20, 30), (100, 140)], [(60, 68), (100, 0)])
    inputs = arrays(layout)
    actual = output_and_gradients(interpreted, inputs, layout, interpret=interpret, window=50)
    assert_close(actual, output_and_gradients(reference_attention, inputs, layout, window=50))


@pytest.mark.parametrize("platform", KERNELS)
def test_bfloat16_stays_close_to_float32(platform):
    inputs = arrays(PACKED, dim=64, dtype=jnp.bfloat16)
    actual = output_and_gradients(KERNELS[platform], inputs, PACKED)
    assert all(result.dtype == jnp.bfloat16 for result in actual)
    expected = output_and_gradients(reference_attention, [x.astype(np.float32) for x in inputs], PACKED)
    assert_close(actual, expected, tolerance=4e-2)


@pytest.mark.parametrize("platform", KERNELS)
def test_skipped_tiles_are_never_read(platform):
    """A tile that was computed and then masked would spread these NaNs, since 0 * NaN is NaN."""
    layout = packed(384, [(60, 68), (60, 68)], [(200, 184)])
    inputs = arrays(layout)
    for x in inputs:
        x[:, :128] = np.nan
    positions = np.tile(np.r_[:128, 500:756], (2, 1))
    positions[0] = np.arange(384)  # The first row's tiles are parted by segment, and the second's by the window.
    for result in output_and_gradients(KERNELS[platform], inputs, layout, window=300, positions=positions):
        assert np.isfinite(result[:, 128:]).all()


def test_stays_in_bounds_in_the_tpu_interpreter():
    """This interpreter raises on an out-of-bounds block, and fills memory that was never written with NaNs."""
    layout = packed(150, [(40, 110)], [])
    inputs = arrays(layout)
    actual = output_and_gradients(interpreted, inputs, layout, interpret=pltpu.InterpretParams())
    assert_close(actual, output_and_gradients(reference_attention, inputs, layout))


def test_works_in_a_sharded_scan_of_checkpointed_layers():
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2, devices=jax.devices()[:4])
    by_head, by_row = P("data", None, "model"), P("data")

    def windowed(attention):
        return lambda *args: attention(*args[:-1], window=args[-1])

    def chosen(*args):
        return lax.platform_dependent(*args, tpu=windowed(dual_causal_attention), default=windowed(interpreted))

    def two_layers(attention):
        windows = np.array([9, 2**31 - 1], np.int32)  # A local layer, and a global one.
        return lambda q, *rest: lax.scan(jax.checkpoint(lambda x, w: (attention(x, *rest, w), None)), q, windows)[0]

    specs = (by_head,) * 3 + (by_row,) * 2 + (P(),)
    sharded = jax.shard_map(chosen, mesh=mesh, in_specs=specs, out_specs=by_head, check_vma=False)
    inputs = arrays(TWO_TILES, heads=4, kv_heads=2)
    assert_close(
        output_and_gradients(two_layers(sharded), inputs, TWO_TILES),
        output_and_gradients(two_layers(windowed(reference_attention)), inputs, TWO_TILES),
    )


@pytest.mark.parametrize(
    ("dim", "dtype", "tile"),
    [(128, jnp.bfloat16, "bf16[64,128]"), (256, jnp.bfloat16, "bf16[32,256]"), (256, jnp.float32, "f32[16,256]")],
)
def test_a_gpus_tiles_shrink_as_heads_widen(dim, dtype, tile):
    """These are the largest for which `benchmarks.gpu.cards` finds room in an L4's shared memory."""
    x = jax.ShapeDtypeStruct((1, 128, 1, dim), dtype)
    assert tile in str(jax.make_jaxpr(KERNELS["gpu"])(x, x, x, *packed(128, [(100, 20)])))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((2, 5, 8))}, "q must be"),
        ({"q": np.ones((2, 0, 4, 8))}, "no empty axis"),
        ({"k": np.ones((2, 6, 2, 8))}, "k and v must both be"),
        ({"v": np.ones((2, 5, 2, 4))}, "k and v must both be"),
        ({"q": np.ones((2, 5, 3, 8))}, "3 query heads must be a multiple of the 2"),
        ({"v": np.ones((2, 5, 2, 8), jnp.bfloat16)}, "all float32 or all bfloat16"),
        ({"segment_ids": np.ones(5, int)}, r"segment_ids must be \[batch, length\]"),
        ({"segment_ids": np.ones((2, 5))}, "must be integers"),
        ({"is_context": np.ones((2, 5), int)}, "must be boolean"),
        ({"shared_prefix": -1}, "must not be negative"),
        ({"window": 2.5}, "window must be one integer"),
        ({"window": np.ones(2, int)}, "window must be one integer"),
        ({"window": 3, "positions": np.arange(5)}, "positions must be"),
        ({"block_size": 100}, "multiple of 128"),
        ({"block_size": 384, "platform": "gpu"}, "power of two"),
        ({"platform": "cuda"}, "platform must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    kv = np.ones((2, 5, 2, 8))
    tokens = {"segment_ids": np.ones((2, 5), int), "is_context": np.zeros((2, 5), bool)}
    with pytest.raises(ValueError, match=message):
        interpreted(**{"q": np.ones((2, 5, 4, 8)), "k": kv, "v": kv, **tokens, **change})
