"""`ring plan`'s estimate of memory, beside that of XLA's GPU compiler. It needs the extra `cuda`, and no GPU.

python -m benchmarks.gpu.memory

It compiles Qwen3-1.7B's steps, kernels included, for a description of one H100.
"""

from typing import Any

import jax

from benchmarks.gpu import QWEN3_1_7B
from benchmarks.gpu.described import devices_of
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

_UNITS, _PIECES, _TOKENS = 10_000, 70_000, 8192
_PAPERS = {"addressing": {"enabled": False}, "experts": {"layer_share": 1.0}}
_CASES: dict[str, tuple[str, dict[str, Any], bool]] = {
    "CPT": ("cpt", _PAPERS, False),
    "CPT, recomputing layers": ("cpt", _PAPERS, True),
    "SFT": ("sft", _PAPERS, False),
    "addressed CPT, 4 experts": ("cpt", {"experts": {"count": 4}}, False),
}


def main() -> None:
    devices = devices_of("H100")
    arch = Architecture.from_config(QWEN3_1_7B)
    print("| peak GiB | estimated | compiled |\n| --- | --- | --- |")
    for name, (stage_name, given, remat) in _CASES.items():
        settings = recipe.resolved(Settings.from_dict(given | {"hardware": {"remat": remat, "device_tokens": _TOKENS}}))
        settings = defaults.with_shapes(settings, arch, defaults.CorpusSize(2**21, 256, 0), 1)
        hardware, stage = chosen(settings.hardware, settings.experts, devices), getattr(settings, stage_name)
        execution, addressed = place(hardware, settings.experts, devices).execution, settings.addressing.alone
        model = abstract_decoder(arch, settings.experts, execution)
        model.index = Index(_PIECES, arch.vocab, arch.embed, execution.mesh) if addressed else None
        layout = Layout(stage.rows, stage.length, execution.mesh, _TOKENS, addressed=addressed)
        rough = Rough(settings, arch, hardware, True, _UNITS * addressed, _PIECES * addressed).update(stage)
        with jax.set_mesh(execution.mesh):
            compiled = update_needs(model, stage, layout, settings.addressing)
        print(f"| {name} | {rough.peak_bytes / GIB:.1f} | {compiled.peak_bytes / GIB:.1f} |", flush=True)


if __name__ == "__main__":
    main()
