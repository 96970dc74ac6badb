"""Descriptions of GPUs, for which XLA can compile on a machine that has none. It needs the extra `cuda`."""

import os
from typing import Any

import jax
from jax._src import xla_bridge

from ring_jax.parallel.cluster import with_gpu_flags

CARDS = {
    "A100": ("NVIDIA A100-SXM4-80GB", "major: 8", 163),
    "L4": ("NVIDIA L4", "major: 8 minor: 9", 99),
    "H100": ("NVIDIA H100 80GB HBM3", "major: 9 feature_extension: ACCELERATED_FEATURES", 227),
    "B200": ("NVIDIA B200", "major: 10 feature_extension: ACCELERATED_FEATURES", 227),
    "RTX PRO 6000": ("NVIDIA RTX PRO 6000", "major: 12 feature_extension: ACCELERATED_FEATURES", 99),
}
"""Each one's name, its compute capability, and the KiB of shared memory that a program may have."""

# The other figures are an H100's. They steer XLA's fusions, and refuse no kernel.
_DESCRIPTION = """
platform_name: "CUDA" device_description_str: "{kind}" dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ {capability} }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared} shared_memory_per_core: {on_a_core}
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
}}"""


def devices_of(card: str) -> list[jax.Device]:
    jax.config.update("jax_platforms", "cpu")
    os.environ["XLA_FLAGS"] = with_gpu_flags(os.environ.get("XLA_FLAGS", ""))
    if "cuda" not in xla_bridge._topology_factories:  # JAX's public way to a topology needs a GPU to be present.
        xla_bridge._discover_and_register_pjrt_plugins()
    if "cuda" not in xla_bridge._topology_factories:
        raise SystemExit("This needs XLA's GPU compiler: pip install '.[cuda]'")
    kind, capability, kib = CARDS[card]
    described = _DESCRIPTION.format(kind=kind, capability=capability, shared=kib << 10, on_a_core=(kib + 1) << 10)
    topology: Any = xla_bridge._topology_factories["cuda"]("", target_config=described, topology="1x1x1")
    return topology._make_compile_only_devices()
