import types

import pytest

from ring_jax.commands.plan import estimates
from ring_jax.settings import Settings


@pytest.mark.parametrize(
    ("hosts", "workers", "cores", "waited"), [(1, 0, 4, 3), (1, 2, 4, 1), (1, 8, 4, 0), (4, 0, 1, 0)]
)
def test_a_plan_counts_the_hours_for_which_the_devices_would_wait_for_batches(hosts, workers, cores, waited):
    """An hour of one-second steps, each of whose batches takes a core four seconds."""
    stage = {"flops": estimates.UTILISATION, "collective_bytes": 0, "rows": 4, "length": estimates.INPUT_RATE}
    planned = {"stages": dict.fromkeys(("cpt", "sft", "rl", "sampling"), stage), "devices": 1, "model_bytes": 0}
    steps = {"cpt": {"steps": 0}, "sft": {"steps": 3600}, "rl": {"steps": 0}}
    settings = Settings.from_dict(steps | {"recipe": "paper", "hardware": {"input_workers": workers}})
    chip = types.SimpleNamespace(flops=1, link_bandwidth=1, memory_bandwidth=1)
    result = estimates.time(planned | {"hosts": hosts}, settings, chip, response=1)
    assert (result["input_cores"], result["hours"]["total"]) == (cores, pytest.approx(1 + waited))
