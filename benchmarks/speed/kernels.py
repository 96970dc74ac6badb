"""`kernel_packed` and `kernel_single`: our attention kernel beside splash attention, forward and backward.

With no TPU the cost is a static estimate: the compiler's bundles for a grid step, times the steps. A step that splash
skips is charged the bundles outside its `pl.when` blocks. Waiting for memory is not counted, on either side.
"""

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from benchmarks.speed import bundles, timing
from pallas_kernels import dual_causal_attention
from pallas_kernels.mask import MaskRule, Tokens
from pallas_kernels.schedule import needed_tiles
from ring_jax.commands.plan.ahead_of_time import devices_of
from ring_jax.console import say
from ring_jax.model.attention import PACKED_BLOCK
from ring_jax.parallel.tpus import Slice
from ring_jax.settings.training import CPT

LENGTH, HEADS, KV_HEADS, DIM = 4096, 32, 8, 128  # Qwen3-8B's.
COMPILED_FOR = "v5e-1"
_LONGEST_UNIT = 200
_OUR_BLOCKS = {"packed": PACKED_BLOCK, "single": 512}  # The model's, and the kernel's default.
# The sides of a tile and of the part that is multiplied at once, and whether the backward pass is one kernel.
_SPLASH = [
    (queries, keys, part, fused)
    for queries, keys, part in [
        (256, 256, 256),
        (512, 512, 512),
        (512, 1024, 512),
        (1024, 1024, 512),
        (1024, 1024, 1024),
    ]
    for fused in (False, True)
]


def _row(kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Segment ids and context flags. A packed row holds units of 100 to 200 tokens, in each view by turns."""
    if kind == "single":
        return np.ones(LENGTH, np.int32), np.zeros(LENGTH, bool)
    lengths, views = np.random.default_rng(0).integers(100, _LONGEST_UNIT + 1, LENGTH // 100), CPT().views
    flags = [np.arange(n) >= int(views[i % len(views)][0] * n) for i, n in enumerate(lengths)]
    return np.repeat(1 + np.arange(len(lengths), dtype=np.int32), lengths)[:LENGTH], np.concatenate(flags)[:LENGTH]


@dataclasses.dataclass(frozen=True)
class _Rival:
    attend: Callable[..., jax.Array]
    """Of q, k and v, with heads first, and the row's segment ids and context flags."""
    prefix: str
    steps: list[tuple[int, int]]
    """The grid steps that each kernel works in and skips, in the order of the kernels' names."""

    @property
    def gradients(self) -> Any:
        return jax.jit(jax.grad(lambda *arrays: self.attend(*arrays).astype(jnp.float32).sum(), (0, 1, 2)))


def _ours(kind: str) -> _Rival:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array, *row: jax.Array) -> jax.Array:
        arrays = (x.swapaxes(0, 1)[None] for x in (q, k, v))
        return dual_causal_attention(*arrays, *(x[None] for x in row), block_size=_OUR_BLOCKS[kind])

    tokens = Tokens(*(x[None] for x in (np.arange(LENGTH), *_row(kind))))  # type: ignore[arg-type]
    tiles = int(needed_tiles(tokens, MaskRule(True, 0), _OUR_BLOCKS[kind]).sum())
    return _Rival(attend, "dual_causal", [(tiles * KV_HEADS, 0)] * 2)  # A step serves a whole group of heads.


def _splash(kind: str, queries: int, keys: int, part: int, fused: bool, *, windowed: bool = False) -> _Rival:
    """With each example's context put first, the sealed mask is causal. One document needs no segment ids."""
    dq: dict[str, Any] = {} if fused else {"block_q_dq": queries, "block_kv_dq": keys}
    sizes = splash.BlockSizes(queries, keys, part, queries, keys, part, **dq, use_fused_bwd_kernel=fused)
    shape = LENGTH, LENGTH
    causal = splash.LocalMask(shape, (_LONGEST_UNIT, 0), 0) if windowed else splash.CausalMask(shape)
    mask = splash.MultiHeadMask([causal] * HEADS)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=sizes)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array, _: jax.Array) -> jax.Array:
        return kernel(q, k, v, splash.SegmentIds(ids, ids) if kind == "packed" else None)

    grids = [
        np.asarray(info.block_mask)
        for info in (kernel.dkv_mask_info, kernel.dq_mask_info, kernel.fwd_mask_info)
        if info
    ]
    return _Rival(attend, "splash", [(HEADS * int((grid > 0).sum()), HEADS * int((grid == 0).sum())) for grid in grids])


def _cost(rival: _Rival, kind: str, dump: pathlib.Path) -> float:
    arrays = [*(np.ones((heads, LENGTH, DIM), jnp.bfloat16) for heads in (HEADS, KV_HEADS, KV_HEADS)), *_row(kind)]
    if jax.default_backend() == "tpu":
        work = functools.partial(rival.gradients, *jax.device_put(arrays))
        return timing.in_turns({"": lambda: jax.block_until_ready(work())}, 50)[""].seconds
    chip = jax.sharding.SingleDeviceSharding(devices_of(Slice.named(COMPILED_FOR))[0])
    rival.gradients.lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=chip) for x in arrays)).compile()
    return sum(
        worked * kernel.total + skipped * (kernel.total - sum(kernel.guarded))
        for kernel, (worked, skipped) in zip(bundles.take(dump, rival.prefix), rival.steps, strict=True)
    )


def compare(kind: str, dump: pathlib.Path) -> dict[str, Any]:
    """`dump` is where `bundles.dump_to` has been told to write."""
    ours, theirs = _cost(_ours(kind), kind, dump), {}
    for sizes in _SPLASH:
        name = "{} x {} by {}".format(*sizes) + ", fused" * sizes[-1]
        try:
            theirs[name] = _cost(_splash(kind, *sizes), kind, dump)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            say(f"  splash at {name} does not fit in VMEM")
            bundles.take(dump, "splash")
    timed = jax.default_backend() == "tpu"
    unit = "seconds" if timed else f"bundles on {COMPILED_FOR}: a static estimate, not a timing"
    result = {"ratio": min(theirs.values()) / ours, "unit": unit, "ours": ours, "splash": theirs}
    if kind == "packed":  # Splash can skip most tiles too, if it is told beforehand how long an example can be.
        rivals = (
            _splash(kind, side, side, side, fused, windowed=True) for side in (256, 512) for fused in (False, True)
        )
        result["ratio_to_windowed_splash"] = min(_cost(rival, kind, dump) for rival in rivals) / ours
    return result
