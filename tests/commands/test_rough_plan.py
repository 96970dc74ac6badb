"""`ring plan` and the choice of a mesh, with no compiler."""

import dataclasses
import json
import types

import pytest

from benchmarks.capacity import QWEN3
from ring_jax.commands.plan import ahead_of_time
from ring_jax.model.config import Architecture
from ring_jax.model.weights import abstract_decoder
from ring_jax.parallel.devices import absent, chosen, place
from ring_jax.parallel.gpus import Cards
from ring_jax.parallel.mesh_choice import fitted
from ring_jax.parallel.tpus import Slice
from ring_jax.settings.bindings import configure
from ring_jax.settings.experts import Experts
from ring_jax.settings.hardware import Hardware

EIGHT_B = Architecture.from_config(QWEN3["8B"])
PAPER = "--gin_file=runs/paper.gin"


@pytest.fixture
def plan(ring, tmp_path, monkeypatch):
    monkeypatch.setattr(ahead_of_time, "has_compiler", lambda: False)
    (tmp_path / "config.json").write_text(json.dumps(QWEN3["8B"]))
    return lambda *flags: ring("plan", "--base", tmp_path, *flags)


@pytest.mark.parametrize(
    ("kind", "name", "fits"),
    [("tpu", "v5e-4", False), ("tpu", "v5e-16", True), ("gpu", "h100", False), ("gpu", "h100-8", True)],
)
def test_the_papers_model_needs_several_chips_and_the_figures_are_labelled(plan, kind, name, fits):
    planned = json.loads(plan(f"--{kind}={name}", PAPER, "--json")[1])
    assert (planned[kind], planned["fits"], planned["estimated"]) == (name, fits, True)
    moments = 2 * 4 * 2 * 36 * 4096 * 12288 / planned["devices"]
    assert planned["stages"]["cpt"]["peak_bytes"] > planned["model_bytes"] + moments
    assert (planned["stages"]["cpt"]["collective_bytes"] > 0) == (planned["devices"] > 1)
    text = plan(f"--{kind}={name}", PAPER)[1]
    assert "ESTIMATES" in text and "hours" in text and "compiler's figures." not in text


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        (["--gpu=h100-3"], 1),
        (["--gpu=h100-12"], 4),
        (["--gpu=h100-6", "--gin.MESH={'fsdp': 6}"], 1),
        (["--gpu=h100-3", "--gin.Experts.count=3"], 1),
    ],
    ids=str,
)
def test_devices_that_do_not_divide_the_width_are_not_taken_to_split_the_weights(plan, flags, parts):
    planned = json.loads(plan(*flags, "--gin.Addressing.width=1", "--json")[1])
    assert planned["model_bytes"] - planned["expert_bytes"] == pytest.approx(2 * 8.19e9 / parts, rel=0.01)
    assert all(stage["peak_bytes"] > planned["model_bytes"] for stage in planned["stages"].values())


def test_a_t4_is_planned_for_in_float32(plan):
    old, new = (json.loads(plan(f"--gpu={name}", "--json")[1]) for name in ("t4", "l4"))
    assert old["model_bytes"] - new["model_bytes"] == pytest.approx(2 * 8.19e9, rel=0.01)


def test_a_corpus_gets_hours_that_follow_the_gpus_rate(ring, base_folder, inputs):
    def hours(gpu):
        out = ring("plan", "--base", base_folder, "--gpu", gpu, "--corpus", inputs["corpus"], "--json")[1]
        return json.loads(out)["estimates"]["hours"]["total"]

    assert 0 < hours("H100") <= hours("l4")


@pytest.mark.parametrize("flag", ["--tpu=v5e", "--tpu=v5e-3", "--tpu=v9-8", "--tpu=", "--gpu=h100-0", "--gpu=8"])
def test_a_wrong_name_is_refused_with_the_right_ones(plan, flag):
    status, _, error = plan(flag)
    assert status == 2 and ("v5e" if "tpu" in flag else "h200") in error


def test_doubling_the_expert_axis_halves_the_experts_on_a_chip():
    def expert_bytes(tpu, expert):
        placement = place(Hardware({"fsdp": 2, "expert": expert}), Experts(4), absent(Slice.named(tpu)))
        return ahead_of_time.device_bytes(abstract_decoder(EIGHT_B, Experts(4), placement.execution).upper.experts)

    assert expert_bytes("v5e-8", 4) / expert_bytes("v5e-4", 2) == pytest.approx(0.5, abs=0.01)


def test_the_mesh_keeps_every_chip_busy_and_what_the_user_set():
    paper, few, many = configure(["runs/paper.gin"]), absent(Slice.named("v5e-16")), absent(Slice.named("v5e-256"))
    assert fitted(paper, EIGHT_B, few).mesh == {"fsdp": 16, "expert": 1, "tensor": 1}
    assert fitted(paper, EIGHT_B, many).mesh == {"fsdp": 64, "expert": 1, "tensor": 4}
    own = Hardware({"tensor": 2}, remat=False, device_tokens=77)
    assert fitted(dataclasses.replace(paper, hardware=own), EIGHT_B, few) == own


def test_a_gpu_recomputes_layers_only_if_it_has_no_room_to_keep_them():
    paper = configure(["runs/paper.gin"])
    roomy, tight = (fitted(paper, EIGHT_B, absent(Cards.named(name))) for name in ("h200-8", "a100-40gb-8"))
    assert tight.remat and not roomy.remat


@pytest.mark.parametrize(
    ("kind", "capability", "expected"),
    [("Tesla T4", "7.5", ("float32", "xla")), ("NVIDIA L4", "8.9", ("bfloat16", "pallas"))],
)
def test_a_gpu_older_than_ampere_gets_neither_bfloat16_nor_the_kernels(kind, capability, expected):
    device = types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability)
    hardware = chosen(Hardware(), Experts(), [device])
    assert (hardware.dtype, hardware.attention) == expected


def test_a_config_file_as_the_base_is_answered_with_its_folder(plan, ring, tmp_path):
    status, _, err = ring("plan", "--base", tmp_path / "config.json", "--gpu=h100")
    assert (status, "whole folder" in err, "Hub" in err) == (2, True, False)


def test_the_finders_and_the_readers_batches_are_shown_as_questions(plan):
    flags = "--gpu=h100-8", "--gin.Addressing.questions=24", "--gin.Reading.rl_questions=5"
    batches = {line.split()[0]: line.split()[1:4] for line in plan(*flags)[1].splitlines() if line}
    assert (batches["sft"], batches["rl"]) == (["24", "questions", "1"], ["5", "questions", "1"])
    assert batches["cpt"][1] == "x" and "questions" not in plan("--gpu=h100-8", PAPER)[1]
