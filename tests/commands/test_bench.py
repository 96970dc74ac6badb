import json

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu.__main__ import Ended, print_steps
from ring_jax.commands import bench
from ring_jax.errors import require
from ring_jax.model.costs import update_flops
from ring_jax.model.weights import abstract_decoder
from ring_jax.settings.experts import Experts
from ring_jax.settings.training import CPT


def test_flops_are_those_that_pytorch_counts_in_the_same_update(base):
    model = transformers.AutoModelForCausalLM.from_pretrained(base.folder, attn_implementation="eager")
    for name, weight in model.named_parameters():  # The embedding's gradient makes it go back through every layer.
        weight.requires_grad = any(part in name for part in ("up_proj", "down_proj", "embed_tokens"))
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros((1, 5), dtype=int)).logits.sum().backward()
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert 5 * update_flops(base.architecture, Experts(layer_share=1.0), 0, CPT.trains) == counted


@pytest.mark.slow
def test_bench_times_and_profiles_every_stage(ring, base_folder, tmp_path, capsys):
    flags = "--json", "--profile", tmp_path, "--gin.Hardware.decode_batch=2"
    _, out, notes = ring("bench", "--base", base_folder, *flags)
    measured = json.loads(out)
    assert 0.1 < measured["stages"]["sft"]["knowledge_share"] < 0.9, "Both experts must get tokens."
    assert notes.count("tokens/s") == 5
    traced = {file.relative_to(tmp_path).parts[0] for file in tmp_path.glob("*/plugins/profile/*/*.xplane.pb")}
    assert traced == {"cpt", "sft", "rl", "sampling", "addressed_cpt"}
    assert list(measured["stages"]) == ["cpt", "sft", "rl"]

    print_steps(Ended(out, [*enumerate(notes.splitlines())]), {"the peer": 1234.0})  # As `benchmarks.gpu steps` does.
    printed = capsys.readouterr().out
    assert "| the peer | 1,234 | unknown |" in printed and "hardware: 1 x cpu" in printed and "nan" not in printed


def test_a_row_is_printed_before_the_next_stage_starts(ring, base_folder, monkeypatch):
    def stepper(trial, stage):
        require(isinstance(stage, CPT), "No further.")
        return dict

    monkeypatch.setattr(bench.Trial, "stepper", stepper)
    monkeypatch.setattr(bench, "random_decoder", abstract_decoder)
    monkeypatch.setattr(bench, "matmul_flops", lambda _: 1e12)
    status, out, _ = ring("bench", "--base", base_folder)
    assert (status, out.splitlines()[-1].split()[0]) == (2, "CPT")
