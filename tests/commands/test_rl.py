"""GSPO through the real sampler and loop, on a toy task."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ring_jax
from ring_jax.training import rewards


@pytest.mark.slow
def test_gspo_teaches_a_random_model_to_write_vowels(base_folder, inputs, tmp_path, monkeypatch):
    def share_of_vowels(rollouts, *_):
        return [{"total": sum(map(one.text.count, "aeiou")) / max(len(one.text), 1)} for one in rollouts]

    monkeypatch.setattr(rewards, "score", share_of_vowels)
    rl = {"steps": 80, "rows": 16, "length": 128, "group": 8, "minibatches": 2, "learning_rate": 1e-2}
    settings = {"experts": {"routed": False, "layer_share": 1}, "cpt": {"steps": 0}, "sft": {"steps": 0}, "rl": rl}
    settings["recipe"] = "paper"
    run = ring_jax.train(base=base_folder, out=tmp_path, **inputs, settings=ring_jax.Settings.from_dict(settings))
    totals = [event.value for event in EventAccumulator(str(run.folder.logs / "rl")).Reload().Scalars("reward/total")]
    assert np.mean(totals[-3:]) > np.mean(totals[:3]) + 0.1
