"""`ring plan`: what a job would need on a TPU slice or on GPUs, found without them."""

import contextlib
import dataclasses
import functools
from typing import Any

from etils import epath

from ring_jax import recipes
from ring_jax.commands.plan import ahead_of_time, estimates
from ring_jax.commands.plan.capacity import capacity
from ring_jax.console import say
from ring_jax.corpus.text.markup import TAG_TOKENS
from ring_jax.data.batch import Layout
from ring_jax.errors import require
from ring_jax.files.scratch import scratch_folder
from ring_jax.model import costs
from ring_jax.model.address_table import AddressTable
from ring_jax.model.base import Base
from ring_jax.model.weights import abstract_decoder
from ring_jax.parallel.devices import absent, chosen, place
from ring_jax.parallel.gpus import Cards
from ring_jax.parallel.memory import TOKENS_A_UNIT, MemoryEstimate, Needs
from ring_jax.parallel.mesh_choice import fitted
from ring_jax.parallel.tpus import Slice
from ring_jax.recipes import sizes
from ring_jax.settings import Settings
from ring_jax.settings.data import MAX_UNIT_TOKENS
from ring_jax.settings.training import CPT
from ring_jax.training import preparing
from ring_jax.training.answering import ROW_LENGTH
from ring_jax.training.rollouts import QUESTION_TOKENS

_TYPICAL_OPENING = 24


def plan(
    base: epath.PathLike,
    tpu: str | None,
    settings: Settings,
    *,
    gpu: str | None = None,
    corpus: epath.PathLike | None = None,
    questions: epath.PathLike | None = None,
    data: epath.PathLike | None = None,
    units: int | None = None,
) -> dict[str, Any]:
    """Bytes are for one device, and FLOPs for the whole slice. Both are for a step: in sampling, a token a row.

    They are the compiler's for a TPU, if it is installed. Otherwise they are counted roughly, and `estimated` says so.
    Given `units`, it counts what a corpus of so many needs, and compiles nothing.
    """
    require(not (corpus and data), "Give --corpus or --data, not both.")
    require(corpus or not questions, "--questions needs --corpus.")
    require((tpu is None) != (gpu is None), "Give one of --tpu and --gpu.")
    target = Cards.named(str(gpu)) if tpu is None else Slice.named(tpu)
    found, chip, named = Base.find(base, weights=False), target.generation, {target.platform: str(target)}
    recipes.check(settings)
    arch, settings, recipe = found.architecture, recipes.resolved(settings), recipes.recipe_of(settings)
    if units is not None:
        require(units >= 1 and not (corpus or data), "--units takes a number from 1 up, in place of a corpus.")
        counted = capacity(settings, arch, units, units * TOKENS_A_UNIT, chip)
        return {"base": str(base), **named, "capacity": counted}
    compiles, more = isinstance(target, Slice) and ahead_of_time.has_compiler(), dict[str, Any]()
    devices = ahead_of_time.devices_of(target) if isinstance(target, Slice) and compiles else absent(target)
    with contextlib.ExitStack() as stack:
        if corpus or data:
            scratch = stack.enter_context(scratch_folder())
            streams = estimates.streams_of(found, settings, corpus, questions, data or scratch)
            size, directory = sizes.CorpusSize.of(streams), streams.directory
            more["capacity"] = capacity(settings, arch, streams.shape.units, size.total, chip)
            settings = dataclasses.replace(settings, experts=recipe.experts_for(settings, arch, size.total))
        else:  # The largest batch and the longest unit that the settings allow.
            longest = (settings.data.max_unit_length or MAX_UNIT_TOKENS) + TAG_TOKENS // 2
            size, streams, directory = sizes.CorpusSize(2**40, longest, _TYPICAL_OPENING), None, None
        hardware = chosen(fitted(settings, arch, devices), settings.experts, devices)
        placement = place(hardware, settings.experts, devices)
        mesh, estimate = placement.execution.mesh, None
        settings = recipe.with_shapes(settings, arch, size, placement.execution)
        if streams:
            settings = recipe.with_steps(settings, streams, preparing.read_general(None))
            estimate = estimates.storage(arch, settings, streams.data, target)

    model, stages = abstract_decoder(arch, settings.experts, placement.execution), {}
    known = (len(directory.lengths), len(directory.owners)) if directory else ()
    rough = MemoryEstimate(settings, arch, hardware, target.platform == "gpu", *known)
    units, pieces = (max(count, 1) for count in rough.corpus)
    if not settings.experts.gated:
        vocabulary, width = (
            len(directory.vocabulary) if directory else arch.vocab,
            min(settings.addressing.width, arch.embed),
        )
        model.address_table = AddressTable(pieces, vocabulary, width, mesh)
    verb = "Compiling" if compiles else "Estimating"

    def described(needs: Needs, **more: int) -> dict[str, Any]:
        fits = needs.collective_bytes is not None and needs.peak_bytes <= chip.memory
        return {**more, **dataclasses.asdict(needs), "fits": fits}

    for stage in (settings.cpt, settings.sft, settings.rl):
        name = type(stage).__name__.lower()
        say(f"{verb} {name.upper()} for {target}.")
        if name in recipe.PACKED:
            assert stage.rows and stage.length
            layout = Layout(stage.rows, stage.length, mesh, placement.device_tokens, (0,) * size.opening)
            layout = dataclasses.replace(layout, addressed=model.address_table is not None)
            batch = {"rows": stage.rows, "length": stage.length, "microbatches": layout.shape[0]}
            compiled = functools.partial(
                ahead_of_time.update_needs, model, stage, layout, recipe.objective(settings, name)
            )
        else:
            assert not isinstance(stage, CPT)
            count = settings.addressing.questions if name == "sft" else settings.reading.rl_questions
            batch = {"questions": count, "rows": count, "length": ROW_LENGTH, "microbatches": 1}
            compiled = functools.partial(ahead_of_time.head_needs, model, stage, settings, size.longest_block, units)
        flops = recipe.step_flops(settings, arch, name, streams)
        stages[name] = described(compiled() if compiles else rough.update(stage), **batch, flops=flops)
    rows, prompt = placement.decode_batch, size.opening + QUESTION_TOKENS
    response = size.longest_block + settings.rl.max_answer_tokens + TAG_TOKENS
    say(f"{verb} the sampler for {target}.")
    if compiles:
        needs = ahead_of_time.sampling_needs(model, settings.rl, rows, prompt, response)
    else:
        needs = rough.sampling(prompt + response)
    stages["sampling"] = described(
        needs,
        rows=rows,
        length=prompt + response,
        microbatches=1,
        flops=rows * costs.forward_flops(arch, prompt + response),
    )

    planned = {
        "base": str(base),
        **named,
        "estimated": not compiles,
        "devices": mesh.size,
        "hosts": target.hosts,
        "memory_bytes": chip.memory,
        "mesh": dict(mesh.shape),
        "device_tokens": placement.device_tokens,
        "remat": placement.execution.remat,
        "model_bytes": ahead_of_time.device_bytes(model),
        "expert_bytes": ahead_of_time.device_bytes(model.upper.experts),
        "stages": stages,
        "fits": all(stage["fits"] for stage in stages.values()),
        **more,
    }
    if estimate is None:
        cpt, rate = stages["cpt"], mesh.size * chip.flops * estimates.UTILISATION
        seconds = cpt["flops"] / rate + (cpt["collective_bytes"] or 0) / chip.link_bandwidth
        planned["cpt_hours_per_billion_tokens"] = seconds / 3600 * 1e9 / (cpt["rows"] * cpt["length"])
    else:
        planned["estimates"] = estimates.time(planned, settings, chip, response) | estimate
    return planned
