"""The kernels through the real TPU compiler, which checks block shapes, layouts and VMEM without a TPU."""

import os

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pallas_kernels import dual_causal_attention

pytest.importorskip("libtpu")
pytestmark = pytest.mark.tpu_compile

TOPOLOGY = os.environ.get("KERNEL_TEST_TOPOLOGY", "v5e:2x2")


@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "dim", "dtype", "options"),
    [
        (4096, 32, 8, 128, "bfloat16", {}),
        (16384, 16, 2, 128, "bfloat16", {"shared_prefix": 7}),
        (333, 4, 2, 64, "float32", {"sealed": False, "shared_prefix": 7}),
        (100, 3, 1, 80, "bfloat16", {"shared_prefix": 7}),
        (100, 2, 2, 8, "bfloat16", {}),
    ],
)
def test_forward_and_backward_compile(length, heads, kv_heads, dim, dtype, options):
    devices = topologies.get_topology_desc(TOPOLOGY, "tpu").devices
    chip = NamedSharding(Mesh(devices[:1], ("chip",)), PartitionSpec())

    def array(dtype, *trailing):
        return jax.ShapeDtypeStruct((2, length, *trailing), dtype, sharding=chip)

    def loss(*args):
        return dual_causal_attention(*args, **options).sum()

    q, kv = array(dtype, heads, dim), array(dtype, kv_heads, dim)
    with jax.default_matmul_precision("highest"):  # Must not reach the bf16 matmuls, which Mosaic would then reject.
        lowered = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(q, kv, kv, array(jnp.int32), array(bool))
    assert lowered.compile().as_text().count('custom_call_target="tpu_custom_call"') == 2
