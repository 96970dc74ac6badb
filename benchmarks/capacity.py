"""What a corpus of the paper's size needs, as `ring plan --units` counts it. It downloads nothing.

CPT's step is also lowered for a slice of 16 v6e chips, at its full size. That needs no TPU, and compiles nothing.
"""

import dataclasses
import json
import pathlib
import tempfile

import jax

from benchmarks import sets
from benchmarks.qwen3 import QWEN3
from ring_jax import recipes
from ring_jax.commands.plan import plan
from ring_jax.commands.plan.ahead_of_time import device_bytes, update_program
from ring_jax.data.batch import Layout
from ring_jax.model.address_table import AddressTable
from ring_jax.model.base import Base
from ring_jax.model.weights import abstract_decoder
from ring_jax.parallel.chips import GIB
from ring_jax.parallel.devices import absent, chosen, place
from ring_jax.parallel.memory import TOKENS_A_UNIT, pieces_of
from ring_jax.parallel.mesh_choice import fitted
from ring_jax.parallel.tpus import Slice
from ring_jax.recipes import default, sizes
from ring_jax.settings import Settings

_UNITS = 1_600_000


def _lower(base: str) -> None:
    arch, tokens = Base.find(base, weights=False).architecture, _UNITS * TOKENS_A_UNIT
    settings, devices = recipes.resolved(Settings()), absent(Slice.named("v6e-16"))
    settings = dataclasses.replace(settings, experts=default.experts_for(settings, arch, tokens))
    placement = place(chosen(fitted(settings, arch, devices), settings.experts, devices), settings.experts, devices)
    settings = default.with_shapes(settings, arch, sizes.CorpusSize(tokens, 256, 2), placement.execution)
    cpt, mesh, model = (
        settings.cpt,
        placement.execution.mesh,
        abstract_decoder(arch, settings.experts, placement.execution),
    )
    assert cpt.rows and cpt.length
    model.address_table = AddressTable(pieces_of(settings, _UNITS, tokens), arch.vocab, settings.addressing.width, mesh)
    layout = Layout(cpt.rows, cpt.length, mesh, placement.device_tokens, (0,), addressed=True)
    update, arguments = update_program(
        model, cpt, layout, default.objective(settings.updated({"cpt": {"steps": 99}}), "cpt")
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.export.export(update, platforms=["tpu"])(*arguments)
    print(f"Chips that 8B's step of CPT was lowered for: {lowered.nr_devices}")
    print(f"Of which along the `expert` axis: {mesh.shape['expert']}")
    print(f"GiB of weights, addresses and moments on each, of its 32: {device_bytes(arguments[:3]) / GIB:.1f}")


def main() -> None:
    sets.header("Qwen3", "units", "experts", "their parameters", "addresses", "keys", "v5e chips, at least", "v6e")
    with tempfile.TemporaryDirectory() as folder:
        for size, config in QWEN3.items():
            pathlib.Path(folder, "config.json").write_text(json.dumps(config))
            v5e, v6e = (plan(folder, tpu, Settings(), units=_UNITS)["capacity"] for tpu in ("v5e-16", "v6e-16"))
            counts = (f"{v5e[f'{part}_parameters'] / 1e9:.1f}B" for part in ("expert", "address", "finder"))
            sets.row(size, f"{_UNITS:,}", v5e["experts"], *counts, v5e["least_chips"], v6e["least_chips"])
        _lower(folder)


if __name__ == "__main__":
    main()
