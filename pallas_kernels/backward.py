"""The backward kernels: one gathers dq for each query block, the other dk and dv for each key block.

Both rebuild a tile's weights from the saved log-sum-exp.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.mask import MaskRule
from pallas_kernels.schedule import Schedule, list_tiles
from pallas_kernels.tile import TOKEN_FIELDS, KernelConfig, kv_head_of, masked_scores, matmul


class _Operands(NamedTuple):
    """What both kernels read: whole arrays outside a kernel, and refs to one head's block inside it."""

    q: Float[Array, "*heads query dim"]
    k: Float[Array, "*kv_heads key dim"]
    v: Float[Array, "*kv_heads key dim"]
    d_out: Float[Array, "*heads query dim"]
    logsumexp: Float[Array, "*heads 1 query"]
    delta: Float[Array, "*heads 1 query"]
    query_tokens: Int[Array, "field query"]
    key_tokens: Int[Array, "key field"]


def _operand_specs(operands: _Operands, block: int, locate: Callable[..., tuple[Any, Any, Any]]) -> _Operands:
    """Block specs for the operands, given a map from a grid point to its (head, query block, key block)."""
    heads, _, dim = operands.q.shape
    group = heads // operands.k.shape[0]

    def spec(shape: tuple[int | None, ...], index: Callable[..., tuple[Any, ...]]) -> Any:
        return pl.BlockSpec(shape, lambda *point: index(*locate(*point)))

    per_query = spec((None, block, dim), lambda head, query, key: (head, query, 0))
    per_key = spec((None, block, dim), lambda head, query, key: (kv_head_of(head, group), key, 0))
    statistic = spec((None, 1, block), lambda head, query, key: (head, 0, query))
    return _Operands(
        q=per_query,
        k=per_key,
        v=per_key,
        d_out=per_query,
        logsumexp=statistic,
        delta=statistic,
        query_tokens=spec((TOKEN_FIELDS, block), lambda head, query, key: (0, query)),
        key_tokens=spec((block, TOKEN_FIELDS), lambda head, query, key: (key, 0)),
    )


def _tile(refs: _Operands, rule: MaskRule) -> tuple[Float[Array, "key query"], Float[Array, "key query"]]:
    """A tile's softmax weights, and the gradient of its scaled scores, in the operands' dtype."""
    scores = masked_scores(refs.q[...], refs.k[...], refs.query_tokens[...], refs.key_tokens[...], rule)
    weights = jnp.exp(scores - refs.logsumexp[...])
    d_weights = matmul(refs.v[...], refs.d_out[...], contract=(1, 1))
    d_scores = weights * (d_weights - refs.delta[...])
    return weights.astype(refs.q.dtype), d_scores.astype(refs.q.dtype)


def _dq_kernel(
    schedule: Schedule,
    refs: _Operands,
    dq_ref: Float[Array, "block dim"],
    acc_ref: Float[Array, "dim block"],
    *,
    rule: MaskRule,
) -> None:
    step, steps = pl.program_id(1), pl.num_programs(1)

    @pl.when(schedule.opens(step))
    def start() -> None:
        acc_ref[...] = jnp.zeros(acc_ref.shape, jnp.float32)

    d_scores = _tile(refs, rule)[1]
    acc_ref[...] += matmul(refs.k[...], d_scores, contract=(0, 0))

    @pl.when(schedule.closes(step, steps))
    def finish() -> None:
        dq_ref[...] = (acc_ref[...] * dq_ref.shape[-1] ** -0.5).T.astype(dq_ref.dtype)


def _dkv_kernel(
    schedule: Schedule,
    refs: _Operands,
    dk_ref: Float[Array, "block dim"],
    dv_ref: Float[Array, "block dim"],
    dk_acc_ref: Float[Array, "block dim"],
    dv_acc_ref: Float[Array, "block dim"],
    *,
    rule: MaskRule,
) -> None:
    step, steps = pl.program_id(1), pl.num_programs(1)
    member, group = pl.program_id(2), pl.num_programs(2)

    @pl.when(schedule.opens(step) & (member == 0))
    def start() -> None:
        dk_acc_ref[...] = jnp.zeros(dk_acc_ref.shape, jnp.float32)
        dv_acc_ref[...] = jnp.zeros(dv_acc_ref.shape, jnp.float32)

    weights, d_scores = _tile(refs, rule)
    dk_acc_ref[...] += matmul(d_scores, refs.q[...])
    dv_acc_ref[...] += matmul(weights, refs.d_out[...])

    @pl.when(schedule.closes(step, steps) & (member == group - 1))
    def finish() -> None:
        dk_ref[...] = (dk_acc_ref[...] * dk_ref.shape[-1] ** -0.5).astype(dk_ref.dtype)
        dv_ref[...] = dv_acc_ref[...].astype(dv_ref.dtype)


def _dq(operands: _Operands, needed: Bool[Array, "batch query_block key_block"], config: KernelConfig) -> Array:
    heads, _, dim = operands.q.shape
    schedule, steps = list_tiles(needed)
    specs = _operand_specs(operands, config.block_size, lambda head, step, s: (head, s.outer[step], s.inner[step]))
    return pl.pallas_call(
        functools.partial(_dq_kernel, rule=config.rule),
        out_shape=jax.ShapeDtypeStruct(operands.q.shape, operands.q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(heads, steps),
            in_specs=[specs],
            out_specs=specs.q,
            scratch_shapes=[pltpu.VMEM((dim, config.block_size), jnp.float32)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=config.interpret,
        name="dual_causal_attention_dq",
    )(schedule, operands)


def _dkv(
    operands: _Operands, needed: Bool[Array, "batch query_block key_block"], config: KernelConfig
) -> tuple[Array, Array]:
    kv_heads, _, dim = operands.k.shape
    group = operands.q.shape[0] // kv_heads
    schedule, steps = list_tiles(needed.mT)
    # The query heads that share a key head are the innermost grid axis, so their gradients are summed in VMEM.
    specs = _operand_specs(
        operands,
        config.block_size,
        lambda kv_head, step, member, s: (kv_head * group + member, s.inner[step], s.outer[step]),
    )
    return pl.pallas_call(
        functools.partial(_dkv_kernel, rule=config.rule),
        out_shape=(jax.ShapeDtypeStruct(operands.k.shape, operands.k.dtype),) * 2,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(kv_heads, steps, group),
            in_specs=[specs],
            out_specs=(specs.k, specs.v),
            scratch_shapes=[pltpu.VMEM((config.block_size, dim), jnp.float32)] * 2,
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
        interpret=config.interpret,
        name="dual_causal_attention_dkv",
    )(schedule, operands)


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
    # The softmax gradient needs each query's sum of `weights * d_weights` over all keys, which equals this.
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)[:, None, :]
    operands = _Operands(q, k, v, d_out, logsumexp, delta, tokens, tokens.T)
    return _dq(operands, needed, config), *_dkv(operands, needed, config)
