import dataclasses
import json

import jax
import numpy as np
import pytest

import ring_jax
from ring_jax.comparison.methods import METHODS
from ring_jax.comparison.parts import adapters, tuning
from ring_jax.comparison.rivals import Rivals
from ring_jax.corpus.questions.probes import make_probe
from ring_jax.errors import require
from ring_jax.model.experts import Routing
from ring_jax.training.events import EventWriter
from ring_jax.training.step import mean_loss
from tests import tiny

pytestmark = pytest.mark.slow

BRIEFLY = ["Measures.timed = 0", "Measures.stressed = 0", "Measures.layers = 0"]


@pytest.fixture(scope="module")
def settings(bert_folder):
    return [
        f"Retrieval.encoder = '{bert_folder}'",
        f"Retrieval.reranker = '{bert_folder}'",
        "Retrieval.query_tokens = 8",
        "Hardware.decode_batch = 4",
        "Marginal.k = 2",
        "Marginal.steps = 2",
        "Parametric.k = 2",
        "Tuning.cpt_epochs = 12",
        "Tuning.qa_epochs = 100",
        "Tuning.least_steps = 0",
        "Tuning.probes_per_unit = 0",
        "Tuning.full_learning_rate = 1e-2",
        "Tuning.lora_learning_rate = 1e-2",
    ]


@pytest.fixture(scope="module")
def compared(trained, inputs, settings, tmp_path_factory):
    out, files = tmp_path_factory.mktemp("compared"), (inputs["corpus"], inputs["questions"])
    more = {"train_questions": inputs["questions"], "gin_params": [*settings, *BRIEFLY]}
    return out, ring_jax.compare(trained.folder.root, *files, out, methods="all", **more)


@pytest.fixture
def rivals(trained, inputs, settings, compared):
    def make(corpus=inputs["corpus"], questions=inputs["questions"], more=()):
        more = {"train_questions": questions, "gin_params": [*settings, *more]}
        return ring_jax.rivals(trained.folder.root, corpus, compared[0], **more)

    return make


def test_every_method_answers_and_those_that_train_learn(compared, trained):
    out, results = compared
    assert results.failed == {}
    found = json.loads((out / "results.json").read_text())["methods"]
    assert list(found) == [name for name, rival in METHODS.items() if not rival.needs_reader]
    answers = [json.loads(line) for line in (out / "answers.jsonl").read_text().splitlines()]
    assert len(answers) == len(found) * len(tiny.QUESTIONS)
    own = trained.ask_all([question for question, _, _ in tiny.QUESTIONS])
    assert [row["answer"] for row in answers if row["method"] == "ring"] == [answer.answer for answer in own]
    assert found["oracle"]["evidence_recall"] == found["rag-bm25"]["evidence_recall"] == 1
    assert found["base"]["has_answer"] == 0 and "evidence_recall" not in found["base"]
    assert min(found[name]["has_answer"] for name in ("full", "lora")) >= 3 / 4  # The fourth is kept for validation.
    assert 0 < found["lora"]["stored_bytes"] < found["full"]["stored_bytes"]
    assert all(found[name]["training_seconds"] > 0 for name in ("ring", "lora", "p-rag", "dyp-rag", "rag-token"))
    assert all(
        {"wrong_adapters", "adapter_gain", "adapter_cosine"} <= found[name].keys() for name in ("p-rag", "dypt-rag")
    )


def test_a_run_with_a_single_pass_is_told_why_it_lends_no_reader(trained, inputs, tmp_path):
    with pytest.raises(ring_jax.RingError, match="needs a run of the default recipe"):
        ring_jax.rivals(trained.folder.root, inputs["corpus"], tmp_path)["rag-pick"]


def test_trained_rivals_are_restored_and_take_another_index(compared, rivals, tmp_path, monkeypatch):
    monkeypatch.setattr(EventWriter, "add", lambda *_: pytest.fail("It trained again."))
    own, questions = rivals(), [question for question, _, _ in tiny.QUESTIONS]
    for name in ("lora", "rag-token", "dyp-rag"):
        assert own[name].ask_all(questions) == compared[1].methods[name].trial.answers
    trained, untrained = (jax.tree.leaves(own[name].finder.encoder.network) for name in ("rag-token", "rag-dense"))
    assert not all(map(np.array_equal, trained, untrained))
    corpus = tiny.write_jsonl(tmp_path / "new.jsonl", [{"id": "new", "title": "New", "text": "Moths eat moss."}])
    assert own["rag-token"].with_index(rivals(corpus, None)["rag-dense"].index).ask(questions[0]).source == "new"


def test_a_kept_result_depends_on_the_passages_and_on_the_settings_that_it_uses(rivals):
    def changed(first, second):
        one, other = rivals(more=first), rivals(more=second)
        return {name for name in METHODS if one.inputs_of(name) != other.inputs_of(name)}

    assert changed([], ["Retrieval.reranked = 2"]) == {"rag-rerank"}
    dense = {name for name in METHODS if name.startswith("rag-")} - {"rag-bm25", "rag-reader", "rag-pick"}
    assert changed([], ["Retrieval.query_prefix = 'q: '"]) == dense
    own = rivals()
    recut = dataclasses.replace(own, passages=rivals(more=["DataSettings.sentences_per_unit = 1"]).passages)
    assert recut.passages.units.checksum != own.passages.units.checksum
    assert recut.inputs_of("rag-bm25") != own.inputs_of("rag-bm25")


def test_an_unfair_or_pointless_setting_gets_a_warning(ring, trained, inputs, settings, tmp_path):
    words = ["compare", trained.folder.root, "--corpus", inputs["corpus"], "--questions", inputs["questions"]]
    bindings = [*settings, *BRIEFLY, "Settings.seed = 7", "Retrieval.floor = 1e9", "Tuning.qa_epochs = 0"]
    words += ["--out", tmp_path, "--methods", "rag-bm25,lora", *(f"--gin.{one.replace(' ', '')}" for one in bindings)]
    err = " ".join(ring(*words)[2].split())
    for message in ("ignores their bindings: seed", "as --train-questions", "No passage was found"):
        assert message in err


@pytest.mark.parametrize(("steps", "given"), [(2, False), (0, True)])
def test_training_questions_are_wanted_only_by_what_trains_on_them(
    ring, trained, inputs, tmp_path, monkeypatch, steps, given
):
    monkeypatch.setattr("ring_jax.commands.compare.rivals_of", lambda *_: require(False, "Stopped."))
    words = ["compare", trained.folder.root, "--corpus", inputs["corpus"], "--questions", inputs["questions"]]
    words += ["--out", tmp_path, "--methods=rag-token,p-rag", f"--gin.Marginal.steps={steps}"]
    err = " ".join(ring(*words, *["--train-questions", inputs["questions"]] * given)[2].split())
    assert ("None of these methods" in err, "as --train-questions" in err) == (given, not given)


def test_a_passages_own_adapter_suits_it_best_and_both_translators_learn(rivals):
    own = rivals(more=["Translation.learning_rate = 3e-3", "Translation.epochs = 2", "Translation.scaled = True"])
    teacher, (unit, *others) = own["p-rag"].reader.adapters_of, own.passages.units
    probes = (make_probe(unit, 0, np.random.default_rng(seed), "test") for seed in range(4))
    batches = [teacher.batch(one.question, one.reference) for one in probes]

    def loss(adapter):
        model = adapters.adapted(own.base.model, adapter, teacher.scale)
        return mean_loss(model, batches, tuning.NEXT_TOKEN, Routing.BASIC)

    right, *wrong = map(loss, teacher([unit, *others]))
    assert right < min(loss(teacher.initial), *wrong) - 0.01
    assert loss(*own["dyp-rag"].reader.adapters_of([unit])) < loss(teacher.initial) - 0.01
    assert loss(*rivals()["dyp-rag"].reader.adapters_of([unit])) == pytest.approx(right, abs=1e-3)


def test_tuning_gets_the_runs_time_at_a_pace_that_is_measured_once(rivals, monkeypatch):
    planned, paces = [], [tuning.Pace(compiling=2, step=0.5)]
    monkeypatch.setattr(tuning, "pace", lambda *_: paces.pop())
    monkeypatch.setattr(tuning, "train", lambda _, stages, *__: planned.append([one.steps for one in stages]) or 0)
    timed = ["Tuning.cpt_epochs = None", "Tuning.qa_epochs = None", "Tuning.qa_share = 0.75"]
    for seconds, least in ((120, None), (240, None), (240, 900)):
        own = rivals(more=[*timed, f"Tuning.least_steps = {least}"])
        dataclasses.replace(own, ring=dataclasses.replace(own.ring, training_seconds=seconds))["lora"]
    assert planned == [[56, 176], [116, 356], [900, 900]]


def test_finished_methods_are_kept_and_a_failure_stops_no_other(ring, trained, inputs, tmp_path, monkeypatch):
    words = ["compare", trained.folder.root, "--corpus", inputs["corpus"], "--questions", inputs["questions"]]
    words += [
        "--out",
        tmp_path,
        "--gin.Measures.timed=1",
        "--gin.Measures.layers=1",
        f"--gin.Retrieval.encoder={tmp_path}",
    ]
    build, built = Rivals.__getitem__, []

    def interrupted(rivals, name):
        built.append(name)
        if built == ["ring", "rag-dense"]:
            raise KeyboardInterrupt
        return build(rivals, name)

    monkeypatch.setattr(Rivals, "__getitem__", interrupted)
    words += ["--methods", "RING, rag-dense,rag-bm25"]
    assert ring(*words)[0] == 130
    first = json.loads((tmp_path / "results.json").read_text())
    assert list(first["methods"]) == ["ring"]
    status, out, err = ring(*words)
    assert built == ["ring", "rag-dense", "rag-dense", "rag-bm25"]
    assert status == 2 and "rag-dense failed" in err and "Traceback" not in err
    assert "HasAnswer" in out and "gold and two irrelevant" in out
    results = json.loads((tmp_path / "results.json").read_text())
    took = results["seconds"]["methods"]
    assert 0 < first["seconds"]["methods"]["ring"] == took["ring"] < sum(took.values()) < results["seconds"]["whole"]
    assert results["advice"] in out
    for name in ("ring", "rag-bm25"):
        assert 0 < results["methods"][name]["first_token_seconds"] <= results["methods"][name]["answer_seconds"]
        assert len(results["layers"][name]) == 3 and all(0 < x < np.log(2) for x in results["layers"][name])

    for more, message in (
        (["--methods", "rag"], "There is no method 'rag'"),
        (["--gin.Retrieval.k=0"], "Retrieval.k must be above 0"),
        (["--out", trained.folder.root], "not a comparison"),
    ):
        status, _, err = ring(*words, *more)
        assert status == 2 and message in err
