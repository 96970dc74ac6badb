"""Whole runs on each family. `tests/model/test_families.py` checks their arithmetic."""

import json

import pytest

import ring_jax
from tests import families, tiny
from tests.data import test_template as templates

pytestmark = pytest.mark.slow
TOKENIZERS = {"gemma3": "gemma", "mistral": "mistral", "phi3": "phi"}


@pytest.mark.parametrize("case", [*TOKENIZERS, "smollm3", "gemma4", "granite4", "ministral3", "olmo3"])
def test_every_stage_runs_and_the_run_answers(tmp_path, ring, inputs, bert_folder, case):
    base, out, end = tiny.write_base(tmp_path / "base"), tmp_path / "run", 1
    if case in TOKENIZERS:
        end = templates.sentencepiece(base, *templates.FAMILIES[TOKENIZERS[case]])[1]
    families.write(base, families.config_of(case, eos_token_id=end))
    files = [word for name, path in inputs.items() for word in (f"--{name}", path)]
    smoke = "smoke" if case in TOKENIZERS else "smoke_default"
    files += [f"--gin_file=runs/{smoke}.gin", "--gin.STEPS=2"]
    files += [] if case in TOKENIZERS else [f"--gin.Addressing.embedder={str(bert_folder)!r}"]
    status, _, said = ring("train", "--base", base, "--out", out, *files)
    assert status == 0, said
    assert json.loads(ring("info", out, "--json")[1])["finished"]
    status, printed, said = ring("ask", out, tiny.QUESTIONS[0][0], "--json")
    assert status == 0, said
    assert json.loads(printed)["question"] == tiny.QUESTIONS[0][0]


def test_gemma_recites_word_for_word_through_its_windows_and_norms(tmp_path, inputs):
    base = tiny.write_base(tmp_path / "base")
    families.write(base, families.config_of("gemma3", hidden_size=64, intermediate_size=256, tie_word_embeddings=False))
    run = ring_jax.train(inputs["corpus"], base, tmp_path / "run", gin_params=tiny.IN_TWO_EXPERTS)
    found = run.search_all([*tiny.DOCUMENTS.values()], 1)
    assert [passage.content for [passage] in found] == [*tiny.DOCUMENTS.values()]
