"""What makes training quick must not change what it learns."""

import jax
import numpy as np
import pytest

import ring_jax
from ring_jax.training import activations, loop
from tests import processes, tiny

SHORT = [f"{stage}.length = 160" for stage in ("CPT", "SFT", "RL")]


def test_cached_states_below_the_experts_train_the_same_memory(base_folder, base, inputs, tmp_path, monkeypatch):
    def memory(name, *params):
        settings = {"gin_files": ["runs/smoke.gin"], "gin_params": [*SHORT, "CPT.steps = 8", *params]}
        ring_jax.train(base=base_folder, out=tmp_path / name, stages="cpt", **inputs, **settings)
        return processes.weights(tmp_path / name, base, "cpt")

    passes, lower = [], activations._lower
    monkeypatch.setattr(activations, "_lower", lambda *arguments: passes.append(1) or lower(*arguments))
    plain = memory("plain", "Hardware.cache_megabytes = 0")
    assert not passes
    cached = memory("cached")
    assert 0 < len(passes) < 8
    # Adam magnifies rounding where a gradient is nearly zero, so a few weights may stray.
    assert np.quantile(np.abs(cached - plain), 0.999) < 1e-5


@pytest.mark.slow
def test_no_stage_compiles_after_its_first_steps(base_folder, inputs, tmp_path, monkeypatch):
    wordy = [
        {"question": f"{'Now tell me, ' * index}{question}", "answers": [answer]}
        for index, (question, answer, _) in enumerate(tiny.QUESTIONS)
    ]
    inputs = inputs | {"questions": tiny.write_jsonl(tmp_path / "wordy.jsonl", wordy)}
    compiled, counts, update = [], {}, loop._Trainer.update

    def count(event, seconds, **_):
        compiled.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    def counted_update(trainer, *arguments):
        update(trainer, *arguments)
        counts.setdefault(trainer.stage.name, []).append(len(compiled))

    monkeypatch.setattr(loop._Trainer, "update", counted_update)
    params = [*SHORT, "STEPS = 12", "RL.minibatches = 1", "SFT.validations = 6", "SFT.patience = 9"]
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        ring_jax.train(
            base=base_folder, out=tmp_path / "run", **inputs, gin_files=["runs/smoke.gin"], gin_params=params
        )
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert 0 < counts["cpt"][0] < counts["sft"][0] < counts["rl"][0]
    for stage, so_far in counts.items():
        assert so_far[-1] == so_far[2], (stage, so_far)
