"""Turns one `ring train` into a grid of runs that share their CPT."""

import ast
import dataclasses
import itertools
import re
from collections.abc import Sequence

from ring_jax.errors import RingError, require
from ring_jax.platform.storage import is_remote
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

    command = command.plus(*_one_recipe(command, axes))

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


def _one_recipe(command: Command, axes: Sequence[Sequence[str]]) -> list[str]:
    """A swept value can choose the paper's recipe. The other points and the shared CPT must then have it too."""
    from ring_jax.config.bindings import configure  # It imports JAX, which takes seconds.
    from ring_jax.config.recipe import resolved

    files, params = command.parsed["gin_files"], command.parsed["gin_params"]
    if (
        command.parsed["start_from"]
        or any(map(is_remote, files))
        or any(one[0].startswith("Addressing.") for one in axes)
    ):
        return []
    own, *swept = (resolved(configure(files, [*params, *more])).addressing for more in [(), *itertools.product(*axes)])
    needed = next((one for one in swept if one != own), None)
    return [f"--gin_param=Addressing.{name} = {getattr(needed, name)}" for name in ("enabled", "single_pass") if needed]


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
