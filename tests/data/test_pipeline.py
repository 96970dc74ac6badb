import collections
import dataclasses
import json
import multiprocessing
import os
import signal

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ring_jax.corpus.records import Instruction, Triple, Unit
from ring_jax.corpus.text import markup
from ring_jax.data import examples
from ring_jax.data.ahead import ONE_AT_A_TIME
from ring_jax.data.batch import Layout
from ring_jax.data.packing import PackedBatches, pack, single_row
from ring_jax.data.streams import Stream, mix
from ring_jax.settings.training import CPT
from tests import tiny


@pytest.mark.parametrize(("alpha", "targets"), [(1, 10), (0.5, 5), (0.25, 2)])
def test_a_dca_view_scores_its_target_block_but_not_the_last_position(alpha, targets):
    view = examples.dca_view(list(range(10)), alpha, 0.3, route=1)
    assert view["is_context"].tolist() == [0] * targets + [1] * (10 - targets)
    assert view["targets"][view["weights"] > 0].tolist() == list(range(1, targets))
    assert view["weights"].sum() == pytest.approx(0.3)


def test_the_loss_covers_the_response_and_its_end_of_turn(chat):
    unit, triple = Unit("Orvale", "It mines salt."), Triple("What?", "salt", "It mines salt.", 0, "user")
    example = examples.search_example(chat, triple, unit, route=2)
    scored = example["targets"][example["weights"] > 0]
    assert markup.parse(chat.decode(scored)) == markup.Response(True, unit, "salt", True)
    assert scored[-1] == chat.stop_ids[0]
    assert chat.opening + example["tokens"][: -len(scored) + 1].tolist() == chat.prompt("What?")


def test_the_decision_to_search_weighs_more_in_both_losses(chat):
    example = examples.stress_decision(examples.general_example(chat, Instruction("Hi", "Yes")), 8)
    batch = Layout(1, 64, tiny.on().mesh, 64).assemble({0: single_row(example)})
    decision = len(chat.prompt("Hi")) - len(chat.opening) - 1
    for weights in (batch.weights, batch.route_weights):
        assert np.flatnonzero(np.asarray(weights) > 1).tolist() == [decision]


def test_a_questions_tokens_can_be_labelled_apart_from_the_decision_and_the_response(chat):
    example = examples.search_example(chat, Triple("What?", "salt", "", 0, "user"), Unit("", "Salt."), route=2)
    routes = examples.route_question(example, 0)["route"]
    decision = len(chat.prompt("What?")) - len(chat.opening) - 1
    assert routes.tolist() == [0] * decision + [2] * (len(routes) - decision)


def test_a_response_that_was_cut_short_is_not_taught_to_end_there(chat):
    ends = [examples.general_example(chat, Instruction("Hi", "Yes", whole))["targets"][-1] for whole in (True, False)]
    assert [end in chat.stop_ids for end in ends] == [True, False]


@pytest.mark.parametrize("every_view", [True, False])
def test_views_carry_their_weights_whether_shown_or_drawn(streams, every_view):
    stream = streams.memorising(CPT.views, every_view=every_view, by_length=True, documents=False, room=64)
    weight = collections.Counter()
    for example in stream.items[: round(20 * stream.epoch)]:
        weight[round(4 * (1 - example["is_context"].mean()))] += example["weights"].mean() / 20 / len(tiny.DOCUMENTS)
    assert weight == pytest.approx({4: 1.0, 2: 0.3, 1: 0.1}, abs=0.03)


def test_an_opening_tells_every_unit_from_the_others(streams):
    probes = [Triple("?", "", "", index, "probe") for index in range(len(streams.data.units))]
    openings = {streams.search_example(probe, short=True)["targets"].tobytes() for probe in probes}
    assert len(openings) == len(probes)


def rows_of(source, count):
    batches = [source.draw(None)[0][0] for _ in range(count)]
    return np.stack([np.asarray(batch.tokens).reshape(-1, batch.tokens.shape[-1])[:3] for batch in batches])


def test_batches_do_not_depend_on_the_mesh_and_resume_exactly(streams):
    items = streams.searching([Instruction("Hi", "Yes")], probes_per_unit=4, question_openings=1, general_ratio=1).items
    layout = Layout(3, 128, tiny.on().mesh, 128, tuple(streams.chat.opening))
    expected = rows_of(PackedBatches(items, layout), 12)
    assert len({row.tobytes() for row in expected.reshape(36, -1)}) > 30

    first = PackedBatches(items, layout)
    rows_of(first, 5)
    second = PackedBatches(items, dataclasses.replace(layout, mesh=tiny.on({"fsdp": 4}).mesh))
    second.set_state(json.loads(json.dumps(first.get_state())))
    assert (rows_of(second, 7) == expected[5:]).all()


def grain_lane(items, layout, row):
    """The pipeline of release 0.1.0, whose checkpoints hold its state."""
    lane = grain.MapDataset.range(10**6).map(lambda i: items[i * layout.rows + (row + i) % layout.rows])
    lane = lane.map(lambda example: {name: values[: layout.room] for name, values in example.items()})
    lengths = dict.fromkeys(items[0], layout.room)
    packed = grain.experimental.FirstFitPackIterDataset(
        lane.to_iter_dataset(ONE_AT_A_TIME), length_struct=lengths, num_packing_bins=4, shuffle_bins=False
    )
    return iter(packed)


@pytest.mark.parametrize("drawn", [0, 3, 4, 9])
def test_a_checkpoint_of_grains_own_packer_resumes_with_the_rows_that_it_would_give(drawn):
    lengths = np.random.default_rng(0).integers(1, 24, 97)
    made = [examples.dca_view([100 * i + j for j in range(n)], 0.5, 1.0, route=1) for i, n in enumerate(lengths)]
    items, layout = grain.MapDataset.source(made).repeat(), Layout(2, 20, tiny.on().mesh, 40)
    lanes = [grain_lane(items, layout, row) for row in range(2)]
    for lane in lanes * drawn:
        next(lane)
    source = PackedBatches(items, layout)
    source.set_state(json.loads(json.dumps({str(row): lane.get_state() for row, lane in enumerate(lanes)})))
    for _ in range(10):
        [batch], _ = source.draw(None)
        for row, theirs in enumerate(map(next, lanes)):
            for name in (*made[0], "segment_ids", "positions"):
                np.testing.assert_array_equal(
                    getattr(batch, name)[0, row], theirs.get(f"tokens_{name}", theirs.get(name))
                )


@pytest.mark.slow
def test_workers_change_no_batch_and_end_with_their_source(streams):
    items = streams.searching([Instruction("Hi", "Yes")], probes_per_unit=4, question_openings=1, general_ratio=1).items
    layout = Layout(3, 128, tiny.on().mesh, 128, tuple(streams.chat.opening))
    expected, first, second = (
        rows_of(PackedBatches(items, layout), 12),
        *(PackedBatches(items, layout, n) for n in (2, 0)),
    )
    assert (rows_of(first, 2) == expected[:2]).all()
    workers = multiprocessing.active_children()
    for worker in workers:  # As Ctrl-C does. Training then takes one more step, and saves.
        os.kill(worker.pid, signal.SIGINT)
    assert (rows_of(first, 9) == expected[2:11]).all()
    second.set_state(first.get_state())
    assert (rows_of(second, 1) == expected[11:]).all()
    del first
    assert [worker.is_alive() for worker in workers] == [False, False]


def test_every_row_gets_the_whole_mixture():
    kinds = [grain.MapDataset.source([examples.dca_view([token] * 4, 1, 1, 1)]).repeat() for token in (5, 6)]
    layout = Layout(4, 16, tiny.on().mesh, 64)
    rows = rows_of(PackedBatches(mix(*(Stream(kind, 1) for kind in kinds)).items, layout), 2)
    assert (rows == 5).mean(axis=(0, 2)).tolist() == [0.5] * 3


def test_the_memorisation_check_scores_the_content_alone(chat):
    block = chat.encode(markup.retrieval_block(Unit("Orvale", "Orvale mines blue salt.")))
    example = examples.content_only(chat, examples.dca_view(block, 1, 1, 1))
    assert chat.decode(example["targets"][example["weights"] > 0]) == 'Orvale mines blue salt."}'


@given(st.lists(st.integers(1, 20), min_size=1, max_size=30))
def test_packing_keeps_each_example_once_whole_and_apart(lengths):
    made = [examples.dca_view([100 * i + j for j in range(n)], 0.5, 1.0, route=1) for i, n in enumerate(lengths)]
    found = []
    for row in pack(grain.MapDataset.source(made), Layout(1, 20, tiny.on().mesh, 20)):
        for segment in set(row["segment_ids"]) - {0}:
            own = row["segment_ids"] == segment
            assert row["positions"][own].tolist() == list(range(own.sum()))
            found.append({name: row[name][own].tolist() for name in made[0]})
        assert not row["weights"][row["segment_ids"] == 0].any()
    assert sorted(found, key=lambda one: one["tokens"]) == [{k: v.tolist() for k, v in one.items()} for one in made]
