"""The jitted update of each stage: on meshes, in bf16, and through the real TPU compiler."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental import topologies

from ring_jax.commands.plan.ahead_of_time import update_needs
from ring_jax.data import examples
from ring_jax.data.batch import Layout
from ring_jax.data.packing import single_row
from ring_jax.model.address_table import AddressTable
from ring_jax.model.costs import layer_parameters
from ring_jax.model.experts import ANY_KNOWLEDGE
from ring_jax.model.weights import abstract_decoder, load_decoder
from ring_jax.parallel.devices import place
from ring_jax.settings.default_recipe import Addressing
from ring_jax.settings.experts import Experts
from ring_jax.settings.hardware import Hardware
from ring_jax.settings.training import CPT, RL, SFT
from ring_jax.training import memorising
from ring_jax.training.paper_stages import objective
from ring_jax.training.rollouts import with_old_log_probs
from ring_jax.training.step import make_update, optimizer_shapes
from tests import tiny

RATES = {"steps": 10, "learning_rate": 1e-3, "router_learning_rate": 1e-3}
STAGES = {"cpt": CPT(**RATES), "sft": SFT(**RATES), "rl": RL(**RATES, temperature=0.6)}
EXPERTS = Experts(count=4, layer_share=0.6)


def batch_for(stage, model, chat, length=40, device_tokens=4096):
    rng, rows = np.random.default_rng(0), {}
    for row in range(8):
        tokens, route = rng.integers(2, tiny.VOCAB, size=10 + 2 * row).tolist(), 1 + row % model.experts.count
        if stage == "cpt":
            example = examples.dca_view(tokens, *CPT.views[row % 3], route)
        else:
            example = examples.exchange(chat, chat.opening + tokens[:4], tokens[4:], route)
        if stage == "rl":
            example["weights"] /= example["weights"].sum()
            example["advantages"] = np.full_like(example["weights"], rng.normal())
        rows[row] = single_row(example)
    layout = Layout(8, length, model.execution.mesh, device_tokens, tuple(chat.opening))
    batch = layout.assemble(rows, ["advantages"] * (stage == "rl"))
    return with_old_log_probs(model, batch, 0.6) if stage == "rl" else batch


def one_step(stage, model, batch):
    """Plain gradient descent at rate 1, so that the change in the parameters is the gradient."""
    goal = dataclasses.replace(objective(STAGES[stage]), optimizer=optax.sgd(1.0))
    _, params, frozen = nnx.split(model, goal.trainable, ...)
    before = [np.array(leaf) for leaf in jax.tree.leaves(params)]
    params, _, metrics = make_update(model, goal)(params, goal.optimizer.init(params), frozen, batch)
    return jax.device_get(metrics), [
        old - new for old, new in zip(before, jax.device_get(jax.tree.leaves(params)), strict=True)
    ]


def step_on(base, chat, stage, execution, experts=EXPERTS, **layout):
    model = tiny.perturb(load_decoder(base, experts, execution))
    return one_step(stage, model, batch_for(stage, model, chat, **layout))


@pytest.fixture(scope="module", params=STAGES)
def reference(request, base, chat):
    return request.param, *step_on(base, chat, request.param, tiny.on())


def assert_same_step(reference, result, least=1e-3):
    (_, expected_metrics, expected), (metrics, gradients) = reference, result
    assert metrics["loss"] == pytest.approx(expected_metrics["loss"], abs=1e-5)
    for ours, theirs in zip(gradients, expected, strict=True):
        assert np.abs(theirs).max() >= least
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("mesh", "attention"),
    [({"fsdp": 2, "expert": 2, "tensor": 2}, "interpret"), ({"data": 2, "expert": 4}, "xla")],
    ids=str,
)
def test_eight_devices_match_one(base, chat, reference, mesh, attention):
    assert_same_step(reference, step_on(base, chat, reference[0], tiny.on(mesh, attention=attention, remat=True)))


@pytest.mark.parametrize("stage", ["cpt", "sft"])
def test_eight_devices_match_one_when_every_token_takes_one_expert(base, chat, stage):
    def step(execution):
        model = tiny.perturb(load_decoder(base, EXPERTS, execution))
        batch = batch_for(stage, model, chat)
        # A zero router ties, and of the Knowledge Experts a tie goes to the first.
        model.upper.experts.router.knowledge_rows[...] *= 0
        route = jnp.full_like(batch.route, 3 if stage == "cpt" else ANY_KNOWLEDGE)
        return one_step(stage, model, batch.replace(route=route))

    expected, result = step(tiny.on()), step(tiny.on({"data": 2, "expert": 4}))
    assert_same_step((stage, *expected), result, least=0)
    assert np.abs(expected[1][-1]).max(axis=(0, 2, 3)).astype(bool).tolist() == [
        stage == "sft",
        False,
        stage == "cpt",
        False,
    ]


def test_experts_that_do_not_divide_among_the_devices_match_one_device(base, chat):
    experts = dataclasses.replace(EXPERTS, count=5)
    execution = place(Hardware(), experts, jax.devices()).execution
    assert execution.mesh.shape["expert"] == 4
    expected = step_on(base, chat, "cpt", tiny.on(), experts)
    assert_same_step(("cpt", *expected), step_on(base, chat, "cpt", execution, experts))


def test_a_step_on_some_rows_of_a_table_is_the_step_on_all_of_it(base):
    def stepped(goal):
        model = load_decoder(base, dataclasses.replace(EXPERTS, count=1, gated=False), tiny.on())
        model.address_table = table = AddressTable(300, tiny.VOCAB, 32, model.execution.mesh)
        rng = np.random.default_rng(0)
        placed = lambda like, x: jax.device_put(x.astype(like.dtype), like.sharding)  # noqa: E731
        like = table.addresses.get_value()
        table.addresses.set_raw_value(placed(like, before := rng.normal(0, 0.1, like.shape).astype(np.float32)))
        table.vocabulary.set_raw_value(placed(table.vocabulary.get_value(), np.arange(tiny.VOCAB)))
        rows = [single_row(examples.dca_view(rng.integers(tiny.VOCAB, size=9).tolist(), 1, 1, 1)) for _ in range(3)]
        rows = [row | {"address": np.full_like(row["tokens"], x)} for row, x in zip(rows, (300, 8, 300), strict=True)]
        batch = Layout(4, 16, model.execution.mesh, 32, addressed=True).assemble(dict(enumerate(rows)))
        params, frozen = nnx.state(model, goal.trainable, ...)
        params = make_update(model, goal)(params, goal.optimizer.init(params), frozen, batch)[0]
        return np.asarray(params["address_table"]["addresses"][...]) - before

    goal = memorising.objective(CPT(steps=10, learning_rate=1e-3), Addressing(compact=False))
    sparse, dense = stepped(goal), stepped(dataclasses.replace(goal, table=None))
    assert np.flatnonzero(sparse.any(1)).tolist() == [7, 299]
    np.testing.assert_allclose(sparse, dense, atol=1e-6)


def test_padding_and_accumulation_change_nothing(base, chat, reference):
    assert_same_step(reference, step_on(base, chat, reference[0], tiny.on(), length=64, device_tokens=128))


def test_bf16_arithmetic_trains_float32_weights(base, chat, reference):
    stage, _, expected = reference
    metrics, gradients = step_on(base, chat, stage, tiny.on(dtype=jnp.bfloat16, remat=True))
    assert not metrics["skipped"]
    assert all(gradient.dtype == np.float32 for gradient in gradients)
    ours, theirs = (np.concatenate([leaf.ravel() for leaf in tree]) for tree in (gradients, expected))
    assert 0.8 < ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) < 1 - 1e-6


@pytest.mark.parametrize("options", [{}, {"dtype": jnp.bfloat16, "remat": True}], ids=["float32", "bfloat16"])
def test_the_first_rl_minibatch_has_a_ratio_of_one(base, chat, options):
    metrics, _ = step_on(base, chat, "rl", tiny.on(**options))
    assert metrics["ratio"] == pytest.approx(1, abs=1e-5)
    assert metrics["clipped"] == 0


def test_an_update_that_is_not_finite_is_skipped(base, chat):
    model = tiny.perturb(load_decoder(base, EXPERTS, tiny.on()))
    batch = batch_for("rl", model, chat)
    metrics, changes = one_step("rl", model, batch.replace(advantages=batch.advantages * np.nan))
    assert metrics["skipped"]
    assert not any(change.any() for change in changes)


@pytest.mark.tpu_compile
@pytest.mark.parametrize(
    ("stage", "experts", "mesh"),
    [("cpt", 1, None), ("sft", 2, {"fsdp": 2, "expert": 2, "tensor": 2}), ("rl", 1, None)],
    ids=str,
)
def test_each_stage_compiles_for_v5e_with_the_kernel_inside(base, stage, experts, mesh):
    pytest.importorskip("libtpu")
    arch = dataclasses.replace(base.architecture, embed=256, mlp=512, head_dim=128, vocab=1024, qk_norm=True)
    placement = place(Hardware(mesh), Experts(experts), topologies.get_topology_desc("v5e:2x4", "tpu").devices)
    model, goal = abstract_decoder(arch, Experts(experts), placement.execution), objective(STAGES[stage])
    layout = Layout(16, 512, placement.execution.mesh, device_tokens=512, opening=(1, 2, 3))
    batch = layout.abstract(["advantages", "old_log_probs"] * (stage == "rl"))
    _, params, frozen = nnx.split(model, goal.trainable, ...)
    lowered = make_update(model, goal).lower(params, optimizer_shapes(model, goal), frozen, batch)
    assert lowered.as_text().count("tpu_custom_call") >= 2  # Forward and backward.
    assert lowered.compile().memory_analysis().peak_memory_in_bytes > 0


@pytest.mark.tpu_compile
def test_a_layer_gathers_only_its_own_weights(base):
    pytest.importorskip("libtpu")
    arch, experts = dataclasses.replace(base.architecture, embed=256, mlp=1024, layers=12), Experts(layer_share=1)
    placement = place(Hardware(attention="xla"), experts, topologies.get_topology_desc("v5e:2x2", "tpu").devices)
    model = abstract_decoder(arch, experts, placement.execution)
    needs = update_needs(model, STAGES["sft"], Layout(4, 128, placement.execution.mesh, 128))
    # Two experts and attention in bf16, gathered for each pass, and the gate's gradient.
    assert needs.collective_bytes < 3 * 2 * 2 * arch.layers * layer_parameters(arch)


def test_one_sharded_expert_matches_one_device(base, chat):
    meshes = None, {"fsdp": 2, "expert": 2, "tensor": 2}
    expected, result = (step_on(base, chat, "sft", tiny.on(mesh), Experts(1, 0.6)) for mesh in meshes)
    assert_same_step(("sft", *expected), result)
