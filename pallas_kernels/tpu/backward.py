"""The backward kernel. It rebuilds each tile's weights once, from the saved log-sum-exp, for all three gradients.

A query block's dq stays in VMEM while its tiles are visited. dk and dv stay there for a whole *panel* of keys, which
for most rows is all of them. A longer row is cut into several panels, and each adds a part to dq.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.products import matmul
from pallas_kernels.schedule import Schedule, list_tiles
from pallas_kernels.tpu.tile import KernelConfig, divide, masked_scores, visible_in_tile


class _Operands(NamedTuple):
    """Whole arrays outside the kernel, and refs to a block of a few heads inside it."""

    q: Float[Array, "heads query dim"]
    k: Float[Array, "*kv_heads key dim"]
    v: Float[Array, "*kv_heads key dim"]
    d_out: Float[Array, "heads query dim"]
    logsumexp: Float[Array, "heads 1 query"]
    delta: Float[Array, "heads 1 query"]
    query_tokens: Int[Array, "field query"]
    key_tokens: Int[Array, "key field"]


def _kernel(
    schedule: Schedule,
    is_first_visit: Int[Array, " step"],
    refs: _Operands,
    dq_ref: Float[Array, "heads block dim"],
    dk_ref: Float[Array, "panel block dim"],
    dv_ref: Float[Array, "panel block dim"],
    acc_ref: Float[Array, "heads dim block"],
    *,
    config: KernelConfig,
) -> None:
    step, steps = pl.program_id(1), pl.num_programs(1)
    keys = lax.rem(schedule.inner[step], jnp.int32(config.panel))

    @pl.when(schedule.opens(step))
    def start_queries() -> None:
        acc_ref[...] = jnp.zeros(acc_ref.shape, jnp.float32)

    @pl.when(is_first_visit[step] != 0)
    def start_keys() -> None:
        dk_ref[keys] = dv_ref[keys] = jnp.zeros(refs.k.shape, jnp.float32)

    k, v = refs.k[...], refs.v[...]
    visible = visible_in_tile(refs.query_tokens[...], refs.key_tokens[...], config.rule)
    dk, dv = dk_ref[keys], dv_ref[keys]
    for head in range(config.heads_at_once):
        q, d_out = refs.q[head], refs.d_out[head]
        weights = jnp.exp(masked_scores(q, k, visible) - refs.logsumexp[head])
        d_scores = (weights * (matmul(v, d_out, contract=(1, 1)) - refs.delta[head])).astype(q.dtype)
        acc_ref[head] += matmul(k, d_scores, contract=(0, 0))
        dk += matmul(d_scores, q)
        dv += matmul(weights.astype(q.dtype), d_out)
    dk_ref[keys], dv_ref[keys] = dk, dv

    @pl.when(schedule.closes(step, steps))
    def finish_queries() -> None:
        for head in range(config.heads_at_once):
            dq_ref[head] = (acc_ref[head] * k.shape[-1] ** -0.5).T.astype(dq_ref.dtype)


def backward(
    q: Float[Array, "heads token dim"],
    k: Float[Array, "kv_heads token dim"],
    v: Float[Array, "kv_heads token dim"],
    tokens: Int[Array, "field token"],
    needed: Bool[Array, "batch query_block key_block"],
    out: Float[Array, "heads token dim"],
    logsumexp: Float[Array, "heads 1 token"],
    d_out: Float[Array, "heads token dim"],
    config: KernelConfig,
) -> tuple[Float[Array, "heads token dim"], Float[Array, "kv_heads token dim"], Float[Array, "kv_heads token dim"]]:
    """The gradients of q, k and v."""
    (heads, length, dim), (batch, blocks, _) = q.shape, needed.shape
    block, together, panels = config.block_size, config.heads_at_once, blocks // config.panel
    teams = heads // together
    # Each panel of each row is scheduled like a row of its own.
    needed = needed.reshape(batch, blocks, panels, -1).swapaxes(1, 2).reshape(batch * panels, blocks, -1)
    schedule, steps = list_tiles(needed)
    first_visitor = needed.argmax(1).ravel()
    is_first_visit = (first_visitor[schedule.inner] == schedule.outer % blocks).astype(jnp.int32)

    def spec(shape: tuple[int | None, ...], index: Any) -> pl.BlockSpec:
        def locate(team: Array, step: Array, tiles: Schedule, _: Array) -> tuple:
            part = tiles.outer[step]
            query = divide(part, panels * blocks) * blocks + lax.rem(part, jnp.int32(blocks))
            return index(team, query, tiles.inner[step], part)

        return pl.BlockSpec(shape, locate)

    per_query = spec((together, block, dim), lambda team, query, key, part: (team, query, 0))
    per_key = spec((None, block, dim), lambda team, query, key, part: (divide(team, teams // len(k)), key, 0))
    statistic = spec((together, 1, block), lambda team, query, key, part: (team, 0, query))
    query_tokens = spec((len(tokens), block), lambda team, query, key, part: (0, query))
    key_tokens = spec((block, len(tokens)), lambda team, query, key, part: (key, 0))
    per_part = spec((together, block, dim), lambda team, query, key, part: (team, part, 0))
    per_panel = spec(
        (None, config.panel, block, dim), lambda team, query, key, part: (team, divide(key, config.panel), 0, 0)
    )
    # The softmax gradient needs each query's sum of `weights * d_weights` over all keys, which equals this.
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)[:, None, :]
    by_team = jax.ShapeDtypeStruct((teams, batch * blocks, block, dim), jnp.float32)
    specs = per_query, per_key, per_key, per_query, statistic, statistic, query_tokens, key_tokens
    dq, dk, dv = pl.pallas_call(
        functools.partial(_kernel, config=config),
        out_shape=(jax.ShapeDtypeStruct((heads, panels * length, dim), q.dtype), by_team, by_team),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(teams, steps),
            in_specs=[_Operands._make(specs)],
            out_specs=(per_part, per_panel, per_panel),
            scratch_shapes=[pltpu.VMEM((together, dim, block), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=config.interpret,
        name="dual_causal_attention_backward",
    )(schedule, is_first_visit, _Operands(q, k, v, d_out, logsumexp, delta, tokens, tokens.T))

    if panels > 1:  # A part with no tile was never written.
        written = needed.any(-1).reshape(batch, panels, blocks, 1, 1)
        dq = jnp.where(written, dq.reshape(heads, batch, panels, blocks, block, dim), 0).sum(2).reshape(q.shape)
    dk, dv = (x.reshape(len(k), -1, length, dim).sum(1) for x in (dk, dv))
    return dq, (dk * dim**-0.5).astype(k.dtype), dv.astype(v.dtype)
