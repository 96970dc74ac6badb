"""`ring plan`: what a job would need on a TPU slice, found without one."""

import contextlib
import dataclasses
import tempfile
from typing import Any

from etils import epath

from ring_jax.config import defaults, recipe
from ring_jax.config.settings import Settings
from ring_jax.console import say
from ring_jax.corpus.prepare import MAX_UNIT_TOKENS
from ring_jax.corpus.text.markup import TAG_TOKENS
from ring_jax.data.batch import Layout
from ring_jax.errors import require
from ring_jax.jobs import estimates, preparing
from ring_jax.jobs.forecast import step_flops
from ring_jax.model import costs
from ring_jax.model.base import Base
from ring_jax.model.index import Index
from ring_jax.model.weights import abstract_decoder
from ring_jax.placement import ahead_of_time
from ring_jax.placement.capacity import TOKENS_A_UNIT, capacity
from ring_jax.placement.devices import place
from ring_jax.placement.mesh_choice import fitted
from ring_jax.platform.sharding import batch_shards
from ring_jax.platform.tpus import Slice
from ring_jax.training.rollouts import QUESTION_TOKENS
from ring_jax.training.settings import CPT

_TYPICAL_OPENING = 24


def plan(
    base: epath.PathLike,
    tpu: str,
    settings: Settings,
    *,
    corpus: epath.PathLike | None = None,
    questions: epath.PathLike | None = None,
    data: epath.PathLike | None = None,
    units: int | None = None,
) -> dict[str, Any]:
    """Bytes are for one device, and FLOPs for the whole slice. Both are for a step: in sampling, a token a row.

    Given `units`, it counts what a corpus of so many needs, and compiles nothing.
    """
    require(not (corpus and data), "Give --corpus or --data, not both.")
    require(corpus or not questions, "--questions needs --corpus.")
    target, found = Slice.named(tpu), Base.find(base, weights=False)
    recipe.check(settings)
    arch, settings = found.architecture, recipe.resolved(settings)
    if units is not None:
        require(units >= 1 and not (corpus or data), "--units takes a number from 1 up, in place of a corpus.")
        counted = capacity(settings, arch, units, units * TOKENS_A_UNIT, target.generation)
        return {"base": str(base), "tpu": str(target), "capacity": counted}
    devices, more = ahead_of_time.devices_of(target), dict[str, Any]()
    with contextlib.ExitStack() as stack:
        if corpus or data:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ring-plan-"))
            streams = estimates.streams_of(found, settings, corpus, questions, data or scratch)
            size, directory = defaults.CorpusSize.of(streams), streams.directory
            more["capacity"] = capacity(settings, arch, streams.shape.units, size.total, target.generation)
            settings = dataclasses.replace(settings, experts=recipe.experts_for(settings, arch, size.total))
        else:  # The largest batch and the longest unit that the settings allow.
            longest = (settings.data.max_unit_length or MAX_UNIT_TOKENS) + TAG_TOKENS // 2
            size, streams, directory = defaults.CorpusSize(2**40, longest, _TYPICAL_OPENING), None, None
        placement = place(fitted(settings, arch, devices), settings.experts, devices)
        mesh, estimate = placement.execution.mesh, None
        settings = defaults.with_shapes(settings, arch, size, batch_shards(mesh), placement.execution.attention)
        if streams:
            settings = defaults.with_steps(settings, streams, preparing.read_general(None))
            estimate = estimates.storage(arch, settings, streams.data, target)

    model, stages = abstract_decoder(arch, settings.experts, placement.execution), {}
    if settings.addressing.enabled:
        sizes = (
            (len(directory.lengths), len(directory.owners), len(directory.vocabulary))
            if directory
            else (1, 1, arch.vocab)
        )
        model.index = Index(*sizes, arch.embed, mesh)

    def described(needs: ahead_of_time.Needs, **more: int) -> dict[str, Any]:
        fits = needs.collective_bytes is not None and needs.peak_bytes <= target.generation.memory
        return {**more, **dataclasses.asdict(needs), "fits": fits}

    for stage in (settings.cpt, settings.sft, settings.rl):
        assert stage.rows and stage.length
        name = type(stage).__name__.lower()
        say(f"Compiling {name.upper()} for {target}.")
        layout = Layout(stage.rows, stage.length, mesh, placement.device_tokens, (0,) * size.opening)
        layout = dataclasses.replace(layout, addressed=name == "cpt" and model.index is not None)
        if settings.addressing.alone and not isinstance(stage, CPT):
            needs = ahead_of_time.head_needs(model, stage, settings.addressing, settings.reading, size.longest_block)
        else:
            needs = ahead_of_time.update_needs(model, stage, layout, settings.addressing)
        stages[name] = described(
            needs,
            rows=stage.rows,
            length=stage.length,
            microbatches=layout.shape[0],
            flops=step_flops(settings, arch, name, len(directory.lengths) if directory else 0),
        )
    say(f"Compiling the sampler for {target}.")
    rows, prompt = placement.decode_batch, size.opening + QUESTION_TOKENS
    response = size.longest_block + settings.rl.max_answer_tokens + TAG_TOKENS
    stages["sampling"] = described(
        ahead_of_time.sampling_needs(model, settings.rl, rows, prompt, response),
        rows=rows,
        length=prompt + response,
        microbatches=1,
        flops=rows * costs.forward_flops(arch, prompt + response),
    )

    planned = {
        "base": str(base),
        "tpu": str(target),
        "devices": mesh.size,
        "hosts": target.hosts,
        "memory_bytes": target.generation.memory,
        "mesh": dict(mesh.shape),
        "device_tokens": placement.device_tokens,
        "model_bytes": ahead_of_time.device_bytes(model),
        "expert_bytes": ahead_of_time.device_bytes(model.upper.experts),
        "stages": stages,
        "fits": all(stage["fits"] for stage in stages.values()),
        **more,
    }
    if estimate is not None:
        planned["estimates"] = estimates.time(planned, settings, target.generation, response) | estimate
    return planned
