"""MemoryEstimate hours, disk and host memory for a planned job. Nothing here has been checked against a TPU."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from ring_jax.commands.train.forecast import INPUT_RATE
from ring_jax.console import say, warn
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.chat import Chat
from ring_jax.data.streams import Streams
from ring_jax.files.storage import files_in
from ring_jax.model import costs
from ring_jax.model.base import Base
from ring_jax.model.config import Architecture
from ring_jax.parallel.chips import GIB, Chip
from ring_jax.parallel.gpus import Cards
from ring_jax.parallel.memory import pieces_of, table_parameters
from ring_jax.parallel.tpus import Slice
from ring_jax.recipes import recipe_of
from ring_jax.recipes.sizes import CHARACTERS_PER_TOKEN, corpus_tokens
from ring_jax.settings import Settings
from ring_jax.training import preparing

UTILISATION = 0.35
"""The assumed share of a chip's peak rate. It allows for recomputation and for the expert that a token did not take."""
_PROCESS_BYTES = 8 * GIB  # Python, the TPU runtime and its compiler.
_PREPARING_BYTES_PER_UNIT = 1500


class _RoughChat(Chat):
    """Stands in where there is a config but no tokenizer. Every few characters are a token."""

    def __init__(self) -> None:
        self.opening, self.stop_ids = [], (0,)
        self._ids = {"": 0}
        self._pieces = [""]

    def prompt(self, text: str) -> list[int]:
        return self.encode(f"user\n{text}\nassistant\n")

    def encode(self, text: str) -> list[int]:
        pieces = [text[at : at + CHARACTERS_PER_TOKEN] for at in range(0, len(text), CHARACTERS_PER_TOKEN)]
        for piece in pieces:
            if self._ids.setdefault(piece, len(self._pieces)) == len(self._pieces):
                self._pieces.append(piece)
        return [self._ids[piece] for piece in pieces]

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        return [*map(self.encode, texts)]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self._pieces[token] for token in tokens)

    def measure(self, texts: list[str]) -> list[int]:
        return [math.ceil(len(text) / CHARACTERS_PER_TOKEN) for text in texts]


def streams_of(
    base: Base,
    settings: Settings,
    corpus: epath.PathLike | None,
    questions: epath.PathLike | None,
    folder: epath.PathLike,
) -> Streams:
    """What training would read. A corpus is prepared in `folder`, without the teacher, whose calls cost money."""
    exact = (base.folder / "tokenizer.json").exists()
    if not exact:
        warn(f"{base.name} has no tokenizer.json, so a token is taken to be {CHARACTERS_PER_TOKEN} characters.")
    if corpus:
        say("Preparing the corpus, to count it.")
        untaught = Settings(data=settings.data)
        preparing.prepare(corpus, folder, questions=questions, base=base if exact else None, settings=untaught)
    data, chat = Prepared(folder), Chat(base) if exact else _RoughChat()
    recipe, arch = recipe_of(settings), base.architecture
    settings = dataclasses.replace(settings, experts=recipe.experts_for(settings, arch, corpus_tokens(data)))
    directory = recipe.directory(data, chat, settings, arch)
    return Streams(
        data, chat, recipe.unit_shape(data, chat, directory), settings.experts.count, settings.seed, directory
    )


def storage(arch: Architecture, settings: Settings, data: Prepared, target: Slice | Cards) -> dict[str, int]:
    units, pieces = len(data.units), pieces_of(settings, len(data.units), corpus_tokens(data))
    index = sum(table_parameters(settings, arch, units, pieces))
    learned = 4 * (costs.expert_parameters(arch, settings.experts) + index)
    # An unfinished stage also stores two moments, and SFT its best parameters.
    unfinished = learned + max(
        4 * copies * costs.expert_parameters(arch, settings.experts, getattr(settings, name).trains)
        for name, copies in (("cpt", 2), ("sft", 3), ("rl", 2))
        if name in recipe_of(settings).PACKED
    )
    prepared = sum(file.stat().length for file in files_in(data.folder))
    return {
        # Two finished stages, the second with its spare, and a checkpoint that is being written beside two others.
        "disk_bytes": prepared + 2 * learned + 4 * unfinished,
        "host_disk_bytes": prepared + 2 * costs.base_parameters(arch),
        "host_memory_bytes": _PROCESS_BYTES
        + max(unfinished // target.hosts, _PREPARING_BYTES_PER_UNIT * len(data.units)),
    }


def time(planned: Mapping[str, Any], settings: Settings, chip: Chip, response: int) -> dict[str, Any]:
    """Arithmetic and collectives are not taken to overlap, and every rollout is taken to run to its limit.

    Batches are made while the devices work, so they add time only where a host has fewer workers than `input_cores`.
    """

    def seconds(name: str, least: float = 0.0) -> float:
        stage = planned["stages"][name]
        arithmetic = stage["flops"] / (planned["devices"] * chip.flops * UTILISATION)
        return max(arithmetic, least) + (stage["collective_bytes"] or 0) / chip.link_bandwidth

    steps = {name: getattr(settings, name).steps for name in ("cpt", "sft", "rl")}
    hours = {name: count * seconds(name) / 3600 for name, count in steps.items()}
    rl = settings.rl
    batches = math.ceil(steps["rl"] / rl.minibatches) * rl.draws if "rl" in recipe_of(settings).PACKED else 0
    batches *= math.ceil(rl.minibatches * planned["stages"]["rl"]["rows"] / planned["stages"]["sampling"]["rows"])
    hours["sampling"] = batches * response * seconds("sampling", planned["model_bytes"] / chip.memory_bandwidth) / 3600
    packed = [name for name in recipe_of(settings).PACKED if name != "rl"]
    cores = {name: _input_seconds(planned, name) / seconds(name) for name in packed}
    workers = max(settings.hardware.input_workers, 1)
    hours["waiting_for_input"] = sum(hours[name] * max(needed / workers - 1, 0) for name, needed in cores.items())
    return {
        "steps": steps,
        "hours": hours | {"total": sum(hours.values())},
        "input_cores": math.ceil(max(cores.values())),
    }


def _input_seconds(planned: Mapping[str, Any], name: str) -> float:
    """For one core to make its host's share of a batch."""
    stage = planned["stages"][name]
    return stage["rows"] * stage["length"] / planned["hosts"] / INPUT_RATE
