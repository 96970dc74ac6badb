"""Compiles a run's programs with the real TPU compiler, from shapes alone, and reads off what they need."""

import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import topologies

from ring_jax.commands.plan.collectives import collective_bytes
from ring_jax.corpus.text.markup import LEAD_IN
from ring_jax.data.batch import Layout
from ring_jax.data.trees import Trees
from ring_jax.decode import sampler
from ring_jax.decode.prefill import Prompts, bucket, padded_rows
from ring_jax.errors import require
from ring_jax.model.adapter import Adapter
from ring_jax.model.address_table import table_of
from ring_jax.model.decoder import Decoder
from ring_jax.model.experts import Routing
from ring_jax.model.query_encoder import QueryEncoder
from ring_jax.parallel.memory import USUAL_KEY_WIDTH, Needs
from ring_jax.parallel.sharding import sharding
from ring_jax.parallel.tpus import Slice
from ring_jax.settings import Settings
from ring_jax.settings.training import CPT, RL, SFT
from ring_jax.training.adapter_stages import Supervision, reinforced_objective, supervised_objective
from ring_jax.training.answering import ROW_LENGTH, prefix_slots
from ring_jax.training.answering_rl import CANDIDATES, Groups
from ring_jax.training.paper_stages import objective
from ring_jax.training.searching import Searches
from ring_jax.training.step import Objective, make_update, optimizer_shapes

_REFUSAL = re.compile(r"Used ([\d.]+)([KMGT]) of [\d.]+[KMGT] hbm|temporaries \(([\d.]+)([KMGT])\) exceeds")


def has_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def devices_of(tpu: Slice) -> Sequence[jax.Device]:
    """Devices that can be compiled for, but that run nothing."""
    require(has_compiler(), "This needs the TPU compiler, which runs on x86-64 Linux. Install it: pip install '.[tpu]'")
    # Or libtpu would ask the cloud's metadata server where it is, and lock other processes out.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    # Without these it prints errors, though a topology takes nothing from them.
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-16")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if tpu.chips == 1 else {}
    if tpu.generation.name == "v4":  # On Cloud TPU its two cores are one device.
        options["chip_config_name"] = "megacore"
    return topologies.get_topology_desc(f"{tpu.generation.name}:{tpu.topology}", "tpu", **options).devices


def device_bytes(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


Program = tuple[jax.stages.Wrapped, tuple]
"""A jitted function, and the shapes of its arguments."""


def update_program(model: Decoder, stage: CPT | SFT | RL, layout: Layout, goal: Objective) -> Program:
    batch = layout.abstract(["advantages", "old_log_probs"] if isinstance(stage, RL) else [])
    return _step(model, goal, batch)


def head_program(model: Decoder, stage: SFT | RL, settings: Settings, longest: int, units: int) -> Program:
    """Of a stage that trains the finder or the answer adapter. `longest` is a unit's length in tokens."""
    model, mesh, reading = jax.tree.map(lambda leaf: leaf, model), model.execution.mesh, settings.reading
    model.adapter, slots = Adapter(model.arch, settings.priming.rank, mesh), prefix_slots([range(2 * longest)])
    if isinstance(stage, RL):
        trees = Trees.abstract(model, 2 * CANDIDATES * reading.rl_questions, ROW_LENGTH, slots)
        return _step(
            model, reinforced_objective(stage, reading.rl_rate), Groups.abstract(trees, reading.rl_questions, mesh)
        )
    model.encoder = QueryEncoder.abstract(model.arch, USUAL_KEY_WIDTH, mesh)
    model.key_shifts = nnx.Param(table_of(units, USUAL_KEY_WIDTH, mesh))
    count, once = settings.addressing.questions, dataclasses.replace(reading, steps=1)
    batch = Supervision(
        Searches.abstract(count, count // 8 + 1, USUAL_KEY_WIDTH, mesh),
        Trees.abstract(model, reading.cases, ROW_LENGTH, slots),
    )
    return _step(model, supervised_objective(dataclasses.replace(stage, steps=1), settings.addressing, once, 1), batch)


def _step(model: Decoder, goal: Objective, batch: Any) -> Program:
    params, frozen = nnx.state(model, goal.trainable, ...)
    return make_update(model, goal), (params, optimizer_shapes(model, goal), frozen, batch)


def update_needs(model: Decoder, stage: CPT | SFT | RL, layout: Layout, goal: Objective) -> Needs:
    update, arguments = update_program(model, stage, layout, goal)
    best = arguments[0] if isinstance(stage, SFT) and stage.validations else ()
    return _compiled(update.lower(*arguments), resident=(arguments, best))[0]


def head_needs(model: Decoder, stage: SFT | RL, settings: Settings, longest: int, units: int) -> Needs:
    update, arguments = head_program(model, stage, settings, longest, units)
    return _compiled(update.lower(*arguments), resident=arguments)[0]


def sampling_needs(model: Decoder, rl: RL, batch: int, prompt: int, response: int) -> Needs:
    """The peak of prefilling and decoding, beside RL's optimiser; and the collectives of one decoded token."""
    mesh, rows = model.execution.mesh, padded_rows(batch, model.execution.mesh)

    def by_rows(length: int, dtype: type) -> Any:
        return jax.ShapeDtypeStruct((rows, length), dtype, sharding=sharding(mesh, (rows, length), ("batch", None)))

    prompts = Prompts(by_rows(bucket(prompt), np.int32), by_rows(bucket(prompt), np.bool_))
    limit: Any = jax.ShapeDtypeStruct((rows,), np.int32, sharding=sharding(mesh, (rows,), ("batch",)))
    given = sampler.Rows(prompts, by_rows(bucket(prompt) + bucket(response), np.int32), limit)
    hold = np.zeros(len(LEAD_IN.split()) * rl.hold_route, np.int32)
    rules = sampler.Rules(np.zeros(2, np.int32), hold, temperature=rl.temperature)
    if not model.experts.gated:
        rules = sampler.Rules(np.zeros(2, np.int32), routing=Routing.RECITE)
    resident = model, optimizer_shapes(model, objective(rl)) if model.experts.gated else ()
    prefilling, compiled = _compiled(sampler.start.lower(model, given, rules), resident)
    if compiled is None:
        return prefilling
    decoding, _ = _compiled(
        sampler.advance.lower(model, compiled.out_info, rules, np.int32(0)), (resident, compiled.out_info)
    )
    return Needs(max(prefilling.peak_bytes, decoding.peak_bytes), decoding.collective_bytes)


def _compiled(lowered: jax.stages.Lowered, resident: Any) -> tuple[Needs, jax.stages.Compiled | None]:
    """`resident` is all that a device holds meanwhile. The compiler counts only the part that the program reads."""
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if not (refusal := _REFUSAL.search(str(error))):
            raise
        size, unit = filter(None, refusal.groups())
        return Needs(int(float(size) * 1024 ** (1 + "KMGT".index(unit))), None), None
    memory = compiled.memory_analysis()
    assert memory is not None
    unread = max(0, device_bytes(resident) - memory.argument_size_in_bytes)
    return Needs(memory.peak_memory_in_bytes + unread, collective_bytes(compiled.as_text() or "")), compiled
