"""A run that an earlier release wrote still opens, whole."""

import json
import shutil

import jax
import numpy as np
import pytest

import ring_jax
from ring_jax.commands.info import info
from ring_jax.corpus.records import Unit
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.run.checkpoints import learned
from ring_jax.run.manifest import FORMAT_VERSION, STAGES
from tests import tiny
from tests.run.store_run import ADDED, FOUND, STORED, TOKENS, found_by_keys


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_gives_the_same_logits_and_knows_its_units(version, tmp_path):
    shutil.unpack_archive(STORED / f"format{version}.zip", tmp_path)
    run, expected = tmp_path / "run", np.load(tmp_path / "logits.npz")
    assert info(run)["finished"]
    assert not np.allclose(expected["cpt"], expected["sft"], atol=1e-3)
    for stage in STAGES:
        ring = ring_jax.load(run, stage=stage, base=tmp_path / "base")
        np.testing.assert_allclose(ring.logits(TOKENS), expected[stage], atol=1e-4)
    units = Prepared(ring.folder.prepared).units
    assert {ring.library.catalog.source(unit): unit.content for unit in units} == {
        title.lower(): text for title, text in tiny.DOCUMENTS.items()
    }
    assert ring.library.catalog.source(Unit(**ADDED)) == (None if version == 1 else "more:ash")


@pytest.mark.parametrize("version", range(3, FORMAT_VERSION + 1))
def test_a_stored_run_of_the_default_recipe_finds_and_recites_its_units(version, tmp_path):
    shutil.unpack_archive(STORED / f"format{version}.zip", tmp_path)
    ring = ring_jax.load(tmp_path / "default", base=tmp_path / "base")
    read = [ring.ask(question, width=1, hops=1, threshold=0) for question in FOUND]
    assert [(one.source, one.verified) for one in read] == [(source, True) for source in FOUND.values()]
    if version >= 4:  # Format 3's answers came from a span head, whose place a primer takes.
        for one, (answer, confidence) in zip(read, json.loads((tmp_path / "read.json").read_text()), strict=True):
            assert (one.answer, one.confidence) == (answer, pytest.approx(confidence, abs=1e-3))


def test_a_stored_run_with_keys_scores_its_units_as_it_did(tmp_path):
    shutil.unpack_archive(STORED / "format4.zip", tmp_path)
    expected = [[source, pytest.approx(x, abs=1e-2)] for source, x in json.loads((tmp_path / "keyed.json").read_text())]
    assert found_by_keys(ring_jax.load(tmp_path / "keyed", base=tmp_path / "base")) == expected != []


def test_upgrade_gives_a_run_of_format_3_keys_and_leaves_its_experts(tmp_path, bert_folder):
    shutil.unpack_archive(STORED / "format3.zip", tmp_path)
    run, base = tmp_path / "default", tmp_path / "base"
    before = ring_jax.load(run, base=base)
    assert not any(memory.table.has_keys for memory in before.memories)
    params = [f"Addressing.embedder = '{bert_folder}'"]
    ring_jax.forget(run, documents="tarn", erase=False, base=base, gin_params=params)  # That gives keys, untrained.
    assert len(ring_jax.upgrade(run, base=base, gin_params=params)) == 2
    after = ring_jax.load(run, base=base)
    assert all(memory.table.has_keys for memory in after.memories)
    for question, source in FOUND.items():  # The tiny embedder's keys are noise, so the order is too.
        assert source in {one.source for one in after.search(question, hops=1)}
    for old, new in zip(before.memories, after.memories, strict=True):
        jax.tree.map(np.testing.assert_array_equal, learned(old.model), learned(new.model))
    assert ring_jax.upgrade(run, base=base, gin_params=params) == []


def test_a_run_from_before_addresses_resumes_with_its_first_command(tmp_path, capsys):
    shutil.unpack_archive(STORED / "format2.zip", tmp_path)
    params = [f"{stage}.{binding}" for stage in ("CPT", "SFT", "RL") for binding in ("length = 128", "steps = 8")]
    given = tiny.write_inputs(tmp_path / "inputs") | {"base": tmp_path / "base", "out": tmp_path / "run"}
    ring = ring_jax.train(**given, gin_files=["runs/smoke.gin"], gin_params=params)
    assert "Already finished: CPT, SFT, RL" in capsys.readouterr().err
    assert (ring.settings.recipe, ring.memories[0].address_table, ring.settings.search.width) == ("paper", None, 16)
    more = tiny.write_jsonl(tmp_path / "more.jsonl", [{"id": "ash", **ADDED}])
    ring_jax.add(given["out"], more, "more", general=given["general"], base=given["base"])
    assert "has been added already" in capsys.readouterr().err
