import dataclasses

import numpy as np
import pytest

from ring_jax.data.batch import Layout
from ring_jax.data.directory import Directory
from ring_jax.data.packing import PackedBatches
from ring_jax.decode.recital import RecitalBatch, recite
from ring_jax.model.weights import load_decoder
from ring_jax.settings.experts import Experts
from ring_jax.training import activations, margins
from tests import tiny


@pytest.mark.parametrize("width", [64, 24])
def test_margins_tell_which_pieces_a_free_recital_gets_right(base, streams, width):
    """Each piece is made what the model recites from a random address, but for one token of every other piece."""
    directory = Directory.plan(streams.data, streams.chat, 2, 4, width)
    model = tiny.perturb(load_decoder(base, Experts(count=2, layer_share=0.6), tiny.on()))
    model.address_table, rng = directory.address_table(model.arch, model.execution.mesh), np.random.default_rng(0)
    model.address_table.addresses.set_raw_value(
        rng.normal(0, 0.2, model.address_table.addresses.shape).astype(np.float32)
    )
    streams, numbers = dataclasses.replace(streams, directory=directory), range(len(directory.owners))
    pieces = [dict(example) for example in streams.pieces]
    for number, written in enumerate(
        recite(model, RecitalBatch.of(model.address_table, directory, numbers, model.arch.vocab), 4)
    ):
        if number % 2:
            place = rng.integers(len(written))
            written[place] = next(token for token in directory.vocabulary if token != written[place])
        tokens = np.array([directory.prompt[-1], *written], np.int32)
        pieces[number] |= {"tokens": tokens[:-1], "targets": tokens[1:]}
    vars(streams)["pieces"] = pieces

    opening = tuple(directory.prompt[:-1].tolist())
    layout = Layout(2, 64, model.execution.mesh, 64, opening, None, True, longest=4)
    cache = activations.CachedBelowExperts(PackedBatches([pieces], layout), pieces, layout, sealed=True)
    order = rng.permutation(numbers)
    least = margins.least_margins(model, streams, order.tolist(), layout, cache.completed)
    assert (least < 0).tolist() == (order % 2 == 1).tolist()
