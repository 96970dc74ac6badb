"""The two studies. Settings are chosen on one and the other is reported. They share no world or held-out wording."""

from benchmarks.facts.arms import UNITS, Arm, Study

CAPACITIES = (2048, 1024, 512, 128)


def _ablation(name: str) -> tuple[str, ...]:
    return (f"ablations/{name}.gin",)


def _rate(rate: float) -> tuple[str, ...]:
    return f"RL.learning_rate = {rate}", f"RL.router_learning_rate = {rate}"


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
    "plain_slower": _rate(2e-5),
    "plain_faster": _rate(5e-4),
    "varied": ("RL.draws = 3",),
    "varied_faster": ("RL.draws = 3", *_rate(5e-4)),
    "probes": ("RL.probes_per_unit = 8",),
    "probes_faster": ("RL.probes_per_unit = 8", *_rate(5e-4)),
    "demonstrations": ("RL.demonstrations = True",),
    "demonstrations_faster": ("RL.demonstrations = True", *_rate(5e-4)),
    "hotter": ("RL.temperature = 1.4",),
}
TUNING = Study(
    "tuning",
    (0,),
    (
        Arm("no_rl", _NO_RL),
        Arm("sft_longer", _NO_RL, ("SFT.epochs = 24",), wide=False),
        Arm("sft_faster", _NO_RL, ("SFT.learning_rate = 1e-2",), wide=False),
        Arm("all_layers", _NO_RL, ("Experts.layer_share = 1",), wide=False),
        *(Arm(name, gin_params=params, parent="no_rl", wide=False) for name, params in _RL_CHANGES.items()),
    ),
)

STUDIES = {"reported": REPORTED, "tuning": TUNING}
