"""`ring eval`: puts questions to a run, and scores its answers."""

from collections.abc import Sequence

import numpy as np
from etils import epath

from ring_jax.answering.records import Query
from ring_jax.console import never_silent, say, warn
from ring_jax.corpus.readers import read_gold
from ring_jax.corpus.records import Question
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.data.chat import Turn
from ring_jax.data.streams import held_out_probes
from ring_jax.errors import require
from ring_jax.evaluation.judges import model_judge
from ring_jax.evaluation.report import Report
from ring_jax.evaluation.scores import score
from ring_jax.loading import load
from ring_jax.ring import Ring
from ring_jax.run import corpora
from ring_jax.settings.bindings import configure

SYNTHETIC = "synthetic probes that training held out (they test the finding, and say little of real answers)"
_SYNTHETIC_COUNT = 64


def eval_run(
    run: epath.PathLike,
    questions: epath.PathLike | None = None,
    *,
    stage: str | None = None,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Report:
    """A broken file of questions is refused before the run is loaded."""
    gold = read_gold(questions, configure(gin_files, gin_params).data.fields, unanswerable=True) if questions else None
    ring = load(run, stage=stage, base=base, gin_files=gin_files, gin_params=gin_params)
    return evaluate(ring, gold or synthetic_questions(ring), str(questions or SYNTHETIC))


def synthetic_questions(ring: Ring, count: int = _SYNTHETIC_COUNT) -> list[Question]:
    """An equal share for each set of experts."""
    stores, questions = corpora.stores(ring.folder, ring.folder.manifest), []
    for store in stores:
        require(
            (store.folder.prepared / "report.json").exists(),
            f"The prepared data is gone from {store.folder.prepared}, and the run's questions too. Give --questions.",
        )
        data, share = Prepared(store.folder.prepared), -(-count // len(stores))
        units = np.arange(len(data.units))
        if ring.manifest.revisions:
            units = units[[ring.library.catalog.source(unit) is not None for unit in data.units]]
            require(units.size, "No unit that the run was trained on is left to make questions of. Give --questions.")
        probes = held_out_probes(data, units, share, ring.settings.seed, "test")
        questions += [Question(probe.question, (probe.answer,), data.units[probe.unit].source) for probe in probes]
    return questions


@never_silent()
def evaluate(ring: Ring, questions: Sequence[Question], origin: str) -> Report:
    """`origin` says where the questions came from."""
    judge, search = model_judge(ring.settings), ring.settings.search
    say(f"Answering {len(questions)} questions." + (" The judge gets at most one call for each." if judge else ""))
    # One limit, searched or not: a longer answer is likelier to hold the gold one.
    queries = [Query(one.question, tuple(Turn("user", text) for text in one.history)) for one in questions]
    answers = ring.answer(queries, max_general_tokens=search.max_answer_tokens)
    scores = score(questions, answers, ring.library.catalog, judge)
    if scores.trained_on:
        warn(f"The run was trained on {scores.trained_on} of these {len(questions)} questions. That flatters it.")
    held_out = ring.settings.data.held_out_documents
    return Report(
        stage=ring.stage,
        questions=origin,
        protocol=f"the paper's: {held_out:.0%} of the documents were kept out of SFT and RL"
        if held_out
        else "the default: no document was set aside for testing",
        search=("single pass" if search.single_pass else f"up to {search.width} candidates")
        + ("" if search.decline else ", with general replies"),
        scores=scores,
    )


def scorecard(ring: Ring) -> Report | None:
    """A quick look at a run that has just been trained. There is none before SFT, when nothing can search yet."""
    count = ring.settings.scorecard_questions
    return evaluate(ring, synthetic_questions(ring, count), SYNTHETIC) if count and ring.stage != "cpt" else None
