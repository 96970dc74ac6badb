"""`ring plan`'s estimate of memory, beside that of XLA's GPU compiler. It needs the extra `cuda`, and no GPU.

python -m benchmarks.gpu.memory

It compiles Qwen3-1.7B's steps, kernels included, for a description of one H100.
"""

import os
from typing import Any

import jax
from jax._src import xla_bridge

from benchmarks.gpu import QWEN3_1_7B
from ring_jax.config import defaults, recipe
from ring_jax.config.settings import Settings
from ring_jax.data.batch import Layout
from ring_jax.model.config import Architecture
from ring_jax.model.index import Index
from ring_jax.model.weights import abstract_decoder
from ring_jax.placement.ahead_of_time import update_needs
from ring_jax.placement.devices import chosen, place
from ring_jax.placement.rough import Rough
from ring_jax.platform.chips import GIB
from ring_jax.platform.cluster import with_gpu_flags

_H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
}"""
_UNITS, _PIECES, _TOKENS = 10_000, 70_000, 8192
_PAPERS = {"addressing": {"enabled": False}, "experts": {"layer_share": 1.0}}
_CASES: dict[str, tuple[str, dict[str, Any], bool]] = {
    "CPT": ("cpt", _PAPERS, False),
    "CPT, recomputing layers": ("cpt", _PAPERS, True),
    "SFT": ("sft", _PAPERS, False),
    "addressed CPT, 4 experts": ("cpt", {"experts": {"count": 4}}, False),
}


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    os.environ["XLA_FLAGS"] = with_gpu_flags(os.environ.get("XLA_FLAGS", ""))
    xla_bridge._discover_and_register_pjrt_plugins()  # JAX's public way to a topology needs a GPU to be present.
    topology: Any = xla_bridge._topology_factories["cuda"]("", target_config=_H100, topology="1x1x1")
    devices = topology._make_compile_only_devices()
    arch = Architecture.from_config(QWEN3_1_7B)
    print("| peak GiB | estimated | compiled |\n| --- | --- | --- |")
    for name, (stage_name, given, remat) in _CASES.items():
        settings = recipe.resolved(Settings.from_dict(given | {"hardware": {"remat": remat, "device_tokens": _TOKENS}}))
        settings = defaults.with_shapes(settings, arch, defaults.CorpusSize(2**21, 256, 0), 1)
        hardware, stage = chosen(settings.hardware, settings.experts, devices), getattr(settings, stage_name)
        execution, addressed = place(hardware, settings.experts, devices).execution, settings.addressing.alone
        model = abstract_decoder(arch, settings.experts, execution)
        model.index = Index(_UNITS, _PIECES, arch.vocab, arch.embed, execution.mesh) if addressed else None
        layout = Layout(stage.rows, stage.length, execution.mesh, _TOKENS, addressed=addressed)
        rough = Rough(settings, arch, hardware, True, _UNITS * addressed, _PIECES * addressed).update(stage)
        with jax.set_mesh(execution.mesh):
            compiled = update_needs(model, stage, layout, settings.addressing)
        print(f"| {name} | {rough.peak_bytes / GIB:.1f} | {compiled.peak_bytes / GIB:.1f} |", flush=True)


if __name__ == "__main__":
    main()
