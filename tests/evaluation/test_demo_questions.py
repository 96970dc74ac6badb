"""The demo's score means something only if its questions can be scored and were not trained on."""

import importlib.resources
import json

from ring_jax.evaluation.matching import has_answer, normalise


def rows(name):
    text = (importlib.resources.files("ring_jax") / f"bundled/demo_{name}.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


def test_each_answer_is_in_its_reference_and_not_in_its_question():
    documents = {row["id"]: row["text"] for row in rows("corpus")}
    for row in rows("train") + rows("heldout"):
        assert row["reference"] in documents[row["document"]]
        assert has_answer(row["reference"], row["answers"])
        assert not has_answer(row["question"], row["answers"])


def test_held_out_questions_ask_for_other_facts_than_training_did():
    trained, held_out = (
        {(row["reference"], normalise(row["answers"][0])) for row in rows(name)} for name in ("train", "heldout")
    )
    assert len(held_out) == 36
    assert not trained & held_out
