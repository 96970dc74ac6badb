"""A run that an earlier release wrote still opens, whole."""

import shutil

import numpy as np
import pytest

import ring_jax
from ring_jax.corpus.prepared import Prepared
from ring_jax.corpus.records import Unit
from ring_jax.run.manifest import FORMAT_VERSION, STAGES
from ring_jax.workflows.describing import info
from tests import tiny
from tests.run.store_run import ADDED, STORED, TOKENS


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
    assert {ring.memory.catalog.source(unit): unit.content for unit in units} == {
        title.lower(): text for title, text in tiny.DOCUMENTS.items()
    }
    assert ring.memory.catalog.source(Unit(**ADDED)) == (None if version == 1 else "more:ash")
