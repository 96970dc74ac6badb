import dataclasses
import json

import pytest

from ring_jax.model.config import Experts
from ring_jax.model.costs import update_flops
from ring_jax.training.settings import CPT


def test_flops_are_two_a_weight_for_each_product_it_is_in(base):
    arch = dataclasses.replace(base.architecture, embed=8, mlp=16, heads=4, kv_heads=2, head_dim=2, layers=3, vocab=10)
    layer, memory, head = 2 * 8 * 8 + 2 * 8 * 4 + 3 * 8 * 16, 2 * 8 * 16, 8 * 10
    assert update_flops(arch, Experts(layer_share=1 / 3), 0, CPT.trains) == 2 * (3 * layer + layer + memory + 2 * head)


@pytest.mark.slow
def test_bench_times_and_profiles_every_stage(ring, base_folder, base, tmp_path):
    flags = "--json", "--profile", tmp_path, "--gin.Hardware.decode_batch=2"
    measured = json.loads(ring("bench", "--base", base_folder, *flags)[1])
    traced = {file.relative_to(tmp_path).parts[0] for file in tmp_path.glob("*/plugins/profile/*/*.xplane.pb")}
    assert traced == {"cpt", "sft", "rl", "sampling"}
    assert list(measured["stages"]) == ["cpt", "sft", "rl"]
    cpt = measured["stages"]["cpt"]
    flops = cpt["utilisation"] * measured["matmul_flops"] / cpt["tokens_per_second"]
    assert flops == pytest.approx(update_flops(base.architecture, Experts(), cpt["length"], CPT.trains))
