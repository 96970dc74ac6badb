"""The two studies. Settings are chosen on one and the other is reported. They share no world or held-out wording."""

from benchmarks.facts.arms import Arm, Study

CAPACITIES = (32, 512, 2048)


def _ablation(name: str) -> tuple[str, ...]:
    return (f"ablations/{name}.gin",)


_NO_RL = _ablation("no_rl")


def _without_rl(name: str, *, wide: bool = True) -> Arm:
    """RL adds more noise than it does gain, so what does not concern RL is compared before it."""
    return Arm(name, _ablation(name) + _NO_RL, wide=wide)


REPORTED = Study(
    "test",
    (1, 2, 3),
    (
        Arm("no_rl", _NO_RL),
        Arm("ring", parent="no_rl"),
        Arm("more_sft", _NO_RL, parent="no_rl", after="cpt", time_of="ring"),
        Arm("no_search_reward", _ablation("no_search_reward"), parent="no_rl"),
        _without_rl("dense", wide=False),
        _without_rl("no_separate_gate", wide=False),
        _without_rl("causal_only"),
        _without_rl("printed_mask"),
        *(Arm(f"units_{units}", _NO_RL, units=units) for units in CAPACITIES),
    ),
)

_CAUTIOUS = ("SFT.basic_questions = True", "SFT.router_margin = 8", "SFT.decision_margin = 4")
_EVERY_GROUP = ("RL.draws = 1", "RL.min_spread = 0")
_RL_CHANGES = {
    "ring": (),
    "every_group": _EVERY_GROUP,
    "plain": (*_EVERY_GROUP, "RL.temperature = 1", "RL.minibatches = 4"),
    "demonstrations": (*_EVERY_GROUP, "RL.demonstrations = True"),
}
TUNING = Study(
    "tuning",
    (0,),
    (
        Arm("no_rl", _NO_RL),
        Arm("cautious_routers", _NO_RL, _CAUTIOUS, parent="no_rl", after="cpt"),
        *(Arm(name, gin_params=params, parent="no_rl", wide=False) for name, params in _RL_CHANGES.items()),
    ),
)

STUDIES = {"reported": REPORTED, "tuning": TUNING}
