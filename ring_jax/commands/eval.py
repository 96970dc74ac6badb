"""`ring eval`."""

from collections.abc import Sequence

from etils import epath

from ring_jax.config.bindings import configure
from ring_jax.evaluation import evaluate
from ring_jax.evaluation.report import Report
from ring_jax.loading import load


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
    gold = (
        evaluate.read_gold(questions, configure(gin_files, gin_params).data.fields, unanswerable=True)
        if questions
        else None
    )
    ring = load(run, stage=stage, base=base, gin_files=gin_files, gin_params=gin_params)
    return evaluate.evaluate(ring, gold or evaluate.synthetic_questions(ring), str(questions or evaluate.SYNTHETIC))
