"""`ring plan`, with the real TPU compiler."""

import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ring_jax.cli.sizing import plan_text
from ring_jax.commands.plan import ahead_of_time
from ring_jax.commands.plan.collectives import collective_bytes
from ring_jax.model import startup
from ring_jax.parallel.devices import chip_of
from ring_jax.parallel.sharding import make_mesh
from ring_jax.parallel.tpus import GIB, Slice
from ring_jax.settings.bindings import configure
from tests import processes

pytest.importorskip("libtpu")
pytestmark = pytest.mark.tpu_compile


def devices(name):
    return ahead_of_time.devices_of(Slice.named(name))


@pytest.mark.parametrize(
    ("name", "count", "hosts"),
    [("v5e-1", 1, 1), ("V5litepod-16", 16, 4), ("v6e-8", 8, 1), ("v5p-16", 8, 2), ("v4-8", 4, 1), ("tpu7x-8", 8, 1)],
)
def test_a_name_gives_the_compilers_devices(name, count, hosts):
    tpu = Slice.named(name)
    assert tpu.devices == count
    assert (len(devices(name)), tpu.hosts, chip_of(devices(name)[0])) == (
        count,
        hosts,
        tpu.generation,
    )


def test_collectives_are_counted_for_each_turn_of_a_loop():
    mesh = make_mesh({"fsdp": 4}, devices("v5e-4"))

    def layers(x, weights):
        def layer(x, weight):
            return jnp.tanh(x @ jax.lax.all_gather(weight, "fsdp", tiled=True)), None

        return jax.lax.scan(layer, x, weights)[0]

    specs = P("fsdp"), P(None, "fsdp")
    shapes = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))
        for shape, spec in zip([(4096, 1024), (7, 1024, 1024)], specs, strict=True)
    ]
    program = jax.jit(jax.shard_map(layers, mesh=mesh, in_specs=specs, out_specs=specs[0]))
    assert collective_bytes(program.lower(*shapes).compile().as_text()) == 7 * 1024 * 1024 * 2


def test_a_program_that_is_too_large_gives_its_size():
    one = NamedSharding(make_mesh({}, devices("v5e-1")), P())
    large = jax.ShapeDtypeStruct((10, 2**14, 2**14), jnp.float32, sharding=one)
    needs, _ = ahead_of_time._compiled(jax.jit(lambda x, y: x + y).lower(large, large), (large, large))
    assert needs.peak_bytes == pytest.approx(30 * GIB, rel=0.02)


def test_a_plan_has_the_choices_and_the_steps_of_training(ring, base_folder, base, inputs, tmp_path, monkeypatch):
    fixed = [*processes.SMALL, "--gin.CPT.steps=None", "--gin.CPT.epochs=2000", "--gin.Experts.count=2"]
    status, out, err = ring(
        "plan", "--base", base_folder, "--tpu=v5e-4", "--corpus", inputs["corpus"], "--json", *fixed
    )
    planned = json.loads(out)
    assert (status, planned["fits"], list(planned["stages"])) == (0, True, ["cpt", "sft", "rl", "sampling"]), err
    for stage in planned["stages"].values():
        assert stage["peak_bytes"] > planned["model_bytes"]
        assert stage["collective_bytes"] > 0
    assert "Estimates, not measurements" in plan_text(planned)

    with monkeypatch.context() as patch:
        patch.setattr(jax, "devices", lambda: devices("v5e-4"))
        patch.setattr(startup, "kernel_fault", lambda *_: None)
        placement = startup.start(configure([], ["Experts.count = 2", "CPT.rows = 4"]), base.architecture)
    assert (dict(placement.execution.mesh.shape), placement.device_tokens) == (
        planned["mesh"],
        planned["device_tokens"],
    )

    monkeypatch.setattr("ring_jax.training.resuming.run_stage", lambda *_: False)
    with pytest.raises(SystemExit):
        ring("train", "--base", base_folder, "--corpus", inputs["corpus"], "--out", tmp_path, *fixed)
    steps = json.loads(ring("info", tmp_path, "--json")[1])["stages"]["cpt"]["steps"]
    assert planned["estimates"]["steps"]["cpt"] == steps > 100
