"""The two studies. Settings are chosen on one and the other is reported. They share no world or held-out wording."""

from benchmarks.facts.arms import UNITS, Arm, Study

CAPACITIES = (2048, 512, 32)


def _ablation(name: str) -> tuple[str, ...]:
    return (f"ablations/{name}.gin",)


_NO_RL = _ablation("no_rl")

# The longest chains of runs come first.
REPORTED = Study(
    "test",
    (1, 2, 3),
    (
        Arm("no_rl", _NO_RL),
        Arm("ring", parent="no_rl"),
        Arm("more_sft", _NO_RL, parent="no_rl", after="cpt", time_of="ring"),
        *(Arm(f"units_{units}", _NO_RL, units=units) for units in CAPACITIES if units > UNITS),
        Arm("dense", _ablation("dense"), wide=False),
        Arm("no_separate_gate", _ablation("no_separate_gate"), wide=False),
        Arm("causal_only", _ablation("causal_only")),
        Arm("printed_mask", _ablation("printed_mask")),
        Arm("no_search_reward", _ablation("no_search_reward"), parent="no_rl"),
        *(Arm(f"units_{units}", _NO_RL, units=units) for units in CAPACITIES if units < UNITS),
    ),
)

_RL_CHANGES = {
    "plain": (),
    "slower": ("RL.learning_rate = 1e-4", "RL.router_learning_rate = 1e-4"),
    "varied": ("RL.draws = 3",),
    "demonstrations": ("RL.demonstrations = True",),
    "on_policy": ("RL.minibatches = 1", "RL.learning_rate = 2e-3"),
    "probes": ("RL.probes_per_unit = 8",),
}
TUNING = Study(
    "tuning",
    (0,),
    (
        Arm("no_rl", _NO_RL),
        Arm(
            "sft_faster",
            _NO_RL,
            ("SFT.learning_rate = 2e-2", "SFT.router_learning_rate = 6e-2"),
            parent="no_rl",
            after="cpt",
        ),
        *(Arm(name, gin_params=params, parent="no_rl", wide=False) for name, params in _RL_CHANGES.items()),
    ),
)

STUDIES = {"reported": REPORTED, "tuning": TUNING}
