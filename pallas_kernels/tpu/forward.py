"""The forward kernel: an online softmax over the scheduled key blocks of each query block."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.products import matmul
from pallas_kernels.schedule import Schedule, list_tiles
from pallas_kernels.tpu.tile import KernelConfig, divide, masked_scores, visible_in_tile

# Hidden scores are -inf and the running maximum starts finite, so a query that has seen no key gets weights of
# exactly zero and never computes `inf - inf`.
_INITIAL_MAX = -1e30


def _kernel(
    schedule: Schedule,
    q_ref: Float[Array, "heads block dim"],
    k_ref: Float[Array, "block dim"],
    v_ref: Float[Array, "block dim"],
    query_tokens_ref: Int[Array, "field block"],
    key_tokens_ref: Int[Array, "block field"],
    out_ref: Float[Array, "heads block dim"],
    logsumexp_ref: Float[Array, "heads 1 block"],
    max_ref: Float[Array, "heads 1 block"],
    sum_ref: Float[Array, "heads 1 block"],
    acc_ref: Float[Array, "heads dim block"],
    *,
    config: KernelConfig,
) -> None:
    step, steps = pl.program_id(1), pl.num_programs(1)

    @pl.when(schedule.opens(step))
    def start() -> None:
        max_ref[...] = jnp.full(max_ref.shape, _INITIAL_MAX, jnp.float32)
        sum_ref[...] = jnp.zeros(sum_ref.shape, jnp.float32)
        acc_ref[...] = jnp.zeros(acc_ref.shape, jnp.float32)

    k, v = k_ref[...], v_ref[...]
    visible = visible_in_tile(query_tokens_ref[...], key_tokens_ref[...], config.rule)
    for head in range(config.heads_at_once):
        scores = masked_scores(q_ref[head], k, visible)
        new_max = jnp.maximum(max_ref[head], scores.max(axis=0, keepdims=True))
        weights = jnp.exp(scores - new_max)
        decay = jnp.exp(max_ref[head] - new_max)
        max_ref[head] = new_max
        sum_ref[head] = decay * sum_ref[head] + weights.sum(axis=0, keepdims=True)
        acc_ref[head] = decay * acc_ref[head] + matmul(v, weights.astype(v.dtype), contract=(0, 0))

    @pl.when(schedule.closes(step, steps))
    def finish() -> None:
        for head in range(config.heads_at_once):
            total = jnp.where(sum_ref[head] == 0, 1.0, sum_ref[head])  # Zero only for padding.
            out_ref[head] = (acc_ref[head] / total).T.astype(out_ref.dtype)
            logsumexp_ref[head] = max_ref[head] + jnp.log(total)


def forward(
    q: Float[Array, "heads token dim"],
    k: Float[Array, "kv_heads token dim"],
    v: Float[Array, "kv_heads token dim"],
    tokens: Int[Array, "field token"],
    needed: Bool[Array, "batch query_block key_block"],
    config: KernelConfig,
) -> tuple[Float[Array, "heads token dim"], Float[Array, "heads 1 token"]]:
    """The attention output, and the log of each query's softmax denominator."""
    heads, length, dim = q.shape
    block, together = config.block_size, config.heads_at_once
    teams = heads // together
    schedule, steps = list_tiles(needed)

    q_spec = pl.BlockSpec((together, block, dim), lambda team, step, s: (team, s.outer[step], 0))
    kv_spec = pl.BlockSpec((None, block, dim), lambda team, step, s: (divide(team, teams // len(k)), s.inner[step], 0))
    query_tokens_spec = pl.BlockSpec((len(tokens), block), lambda team, step, s: (0, s.outer[step]))
    key_tokens_spec = pl.BlockSpec((block, len(tokens)), lambda team, step, s: (s.inner[step], 0))
    logsumexp_spec = pl.BlockSpec((together, 1, block), lambda team, step, s: (team, 0, s.outer[step]))
    return pl.pallas_call(
        functools.partial(_kernel, config=config),
        out_shape=(jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((heads, 1, length), jnp.float32)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(teams, steps),
            in_specs=(q_spec, kv_spec, kv_spec, query_tokens_spec, key_tokens_spec),
            out_specs=(q_spec, logsumexp_spec),
            scratch_shapes=[pltpu.VMEM((together, rows, block), jnp.float32) for rows in (1, 1, dim)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=config.interpret,
        name="dual_causal_attention_forward",
    )(schedule, q, k, v, tokens, tokens.T)
