"""The forward kernel: an online softmax over the scheduled key blocks of each query block."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.mask import MaskRule
from pallas_kernels.schedule import Schedule, list_tiles
from pallas_kernels.tile import TOKEN_FIELDS, KernelConfig, kv_head_of, masked_scores, matmul

# Hidden scores are -inf and the running maximum starts finite, so a query that has seen no key gets weights of
# exactly zero and never computes `inf - inf`.
_INITIAL_MAX = -1e30


def _kernel(
    schedule: Schedule,
    q_ref: Float[Array, "block dim"],
    k_ref: Float[Array, "block dim"],
    v_ref: Float[Array, "block dim"],
    query_tokens_ref: Int[Array, "field block"],
    key_tokens_ref: Int[Array, "block field"],
    out_ref: Float[Array, "block dim"],
    logsumexp_ref: Float[Array, "1 block"],
    max_ref: Float[Array, "1 block"],
    sum_ref: Float[Array, "1 block"],
    acc_ref: Float[Array, "dim block"],
    *,
    rule: MaskRule,
) -> None:
    step, steps = pl.program_id(1), pl.num_programs(1)

    @pl.when(schedule.opens(step))
    def start() -> None:
        max_ref[...] = jnp.full(max_ref.shape, _INITIAL_MAX, jnp.float32)
        sum_ref[...] = jnp.zeros(sum_ref.shape, jnp.float32)
        acc_ref[...] = jnp.zeros(acc_ref.shape, jnp.float32)

    scores = masked_scores(q_ref[...], k_ref[...], query_tokens_ref[...], key_tokens_ref[...], rule)
    new_max = jnp.maximum(max_ref[...], scores.max(axis=0, keepdims=True))
    weights = jnp.exp(scores - new_max)
    decay = jnp.exp(max_ref[...] - new_max)
    max_ref[...] = new_max
    sum_ref[...] = decay * sum_ref[...] + weights.sum(axis=0, keepdims=True)
    acc_ref[...] = decay * acc_ref[...] + matmul(v_ref[...], weights.astype(v_ref.dtype), contract=(0, 0))

    @pl.when(schedule.closes(step, steps))
    def finish() -> None:
        total = jnp.where(sum_ref[...] == 0, 1.0, sum_ref[...])  # Zero only for padding.
        out_ref[...] = (acc_ref[...] / total).T.astype(out_ref.dtype)
        logsumexp_ref[...] = max_ref[...] + jnp.log(total)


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
    group, block = heads // k.shape[0], config.block_size
    schedule, steps = list_tiles(needed)

    q_spec = pl.BlockSpec((None, block, dim), lambda head, step, s: (head, s.outer[step], 0))
    kv_spec = pl.BlockSpec((None, block, dim), lambda head, step, s: (kv_head_of(head, group), s.inner[step], 0))
    query_tokens_spec = pl.BlockSpec((TOKEN_FIELDS, block), lambda head, step, s: (0, s.outer[step]))
    key_tokens_spec = pl.BlockSpec((block, TOKEN_FIELDS), lambda head, step, s: (s.inner[step], 0))
    logsumexp_spec = pl.BlockSpec((None, 1, block), lambda head, step, s: (head, 0, s.outer[step]))
    return pl.pallas_call(
        functools.partial(_kernel, rule=config.rule),
        out_shape=(jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((heads, 1, length), jnp.float32)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(heads, steps),
            in_specs=(q_spec, kv_spec, kv_spec, query_tokens_spec, key_tokens_spec),
            out_specs=(q_spec, logsumexp_spec),
            scratch_shapes=[pltpu.VMEM((rows, block), jnp.float32) for rows in (1, 1, dim)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=config.interpret,
        name="dual_causal_attention_forward",
    )(schedule, q, k, v, tokens, tokens.T)
