"""Turns one `ring train` into a grid of runs that share their CPT."""

import ast
import dataclasses
import itertools
import re
from collections.abc import Sequence

from ring_jax.errors import RingError, require
from ring_jax.run.manifest import stages_named

from job import Command

# The sections that come into play after CPT. Points that differ in any other need a CPT each.
_AFTER_CPT = ("SFT.", "RL.", "RewardWeights.", "Search.", "judge/Endpoint.")


@dataclasses.dataclass(frozen=True)
class Family:
    trunk: Command | None
    """Trains the CPT. There is none if the command branches from a run already, or if nothing is swept."""
    points: list[Command]


def families(command: Command, sweep: Sequence[str]) -> list[Family]:
    if not sweep:
        return [Family(None, [command])]
    parsed = command.parsed
    require(parsed["command"] == "train", "--sweep works with `train` alone.")
    axes = [_axis(text) for text in sweep]
    early = [axis for axis in axes if not axis[0].startswith(_AFTER_CPT)]
    late = [axis for axis in axes if axis not in early]
    require(not (early and parsed["start_from"]), f"{early and early[0][0]} would change the CPT that --from names.")
    stages = [name for name in stages_named(parsed["stages"]) if name != "cpt"]
    require(stages or not late, "With --stages cpt, only settings that change CPT can be swept.")

    def run(label: str, bindings: Sequence[str]) -> Command:
        out = f"{parsed['out'].rstrip('/')}/{'_'.join(filter(None, [label, *map(_slug, bindings)]))}"
        return command.minus("--out").plus(f"--out={out}", *(f"--gin_param={binding}" for binding in bindings))

    made = []
    for shared in itertools.product(*early):
        points = [run("", shared + own) for own in itertools.product(*late)]
        if parsed["start_from"] or not late:
            made.append(Family(None, points))
            continue
        trunk = run("cpt", shared).minus("--stages").plus("--stages=cpt")
        branch = f"--from={trunk.parsed['out']}:cpt", f"--stages={','.join(stages)}"
        made.append(Family(trunk, [one.minus("--corpus", "--questions", "--stages").plus(*branch) for one in points]))
    everything = in_order(made)
    require(len({one.parsed["out"] for one in everything}) == len(everything), "Two points of the sweep are alike.")
    for one in everything:
        one.bindings()
    return made


def in_order(made: Sequence[Family]) -> list[Command]:
    return [command for family in made for command in (family.trunk, *family.points) if command]


def _axis(text: str) -> list[str]:
    name, _, values = text.partition("=")
    try:
        parsed = ast.literal_eval(values.strip())
    except (SyntaxError, ValueError):
        parsed = None
    if not (isinstance(parsed, list | tuple) and parsed):
        raise RingError(f"--sweep takes a setting and a list of values, such as 'SFT.epochs = [2, 4]', not {text!r}.")
    return [f"{name.strip()} = {value!r}" for value in parsed]


def _slug(binding: str) -> str:
    return re.sub(r"[^\w.\-]+", "-", binding).strip("-")
