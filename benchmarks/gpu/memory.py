"""`ring plan`'s estimate of memory, beside that of XLA's GPU compiler. It needs the extra `cuda`, and no GPU.

python -m benchmarks.gpu.memory

It compiles Qwen3-1.7B's steps, kernels included, for a description of one H100.
"""

from typing import Any

import jax

from benchmarks.gpu import QWEN3_1_7B
from benchmarks.gpu.described import devices_of
from ring_jax import recipes
from ring_jax.commands.plan.ahead_of_time import update_needs
from ring_jax.data.batch import Layout
from ring_jax.model.address_table import AddressTable
from ring_jax.model.config import Architecture
from ring_jax.model.weights import abstract_decoder
from ring_jax.parallel.chips import GIB
from ring_jax.parallel.devices import chosen, place
from ring_jax.parallel.memory import MemoryEstimate
from ring_jax.recipes import sizes
from ring_jax.settings import Settings

_UNITS, _PIECES, _TOKENS = 10_000, 70_000, 8192
_PAPERS = {"recipe": "paper", "experts": {"layer_share": 1.0}}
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
        settings = recipes.resolved(
            Settings.from_dict(given | {"hardware": {"remat": remat, "device_tokens": _TOKENS}})
        )
        recipe, hardware = recipes.recipe_of(settings), chosen(settings.hardware, settings.experts, devices)
        execution, addressed = place(hardware, settings.experts, devices).execution, not settings.experts.gated
        settings = recipe.with_shapes(settings, arch, sizes.CorpusSize(2**21, 256, 0), execution)
        stage = getattr(settings, stage_name)
        model = abstract_decoder(arch, settings.experts, execution)
        model.address_table = (
            AddressTable(_PIECES, arch.vocab, settings.addressing.width, execution.mesh) if addressed else None
        )
        layout = Layout(stage.rows, stage.length, execution.mesh, _TOKENS, addressed=addressed)
        rough = MemoryEstimate(settings, arch, hardware, True, _UNITS * addressed, _PIECES * addressed).update(stage)
        with jax.set_mesh(execution.mesh):
            compiled = update_needs(model, stage, layout, recipe.objective(settings, stage_name))
        print(f"| {name} | {rough.peak_bytes / GIB:.1f} | {compiled.peak_bytes / GIB:.1f} |", flush=True)


if __name__ == "__main__":
    main()
