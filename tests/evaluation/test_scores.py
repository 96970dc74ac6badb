from ring_jax.answering.records import DECLINED, Answer, Evidence
from ring_jax.corpus.records import Question
from ring_jax.evaluation.scores import score


def test_evidence_counts_only_if_it_is_verbatim_and_holds_the_answer(streams):
    holds, lacks = Evidence("Quill", "It burns moss."), Evidence("Quill", "It is heavy.")
    answers = [
        Answer("?", "Moss", holds, verified=True),
        Answer("?", "It burns moss daily", holds, verified=False),
        Answer("?", "Coal", lacks, verified=True),
        Answer("?", DECLINED, declined=True),
    ]
    questions = [Question("?", ("moss",), "quill")] * 3 + [Question("?", ("passage",), "elsewhere")]
    scores = score(questions, answers, streams.data.catalog, judge=lambda cases: [True, None, False, False])
    overall = {name: estimate.value for name, estimate in scores.groups["all"].items()}
    assert (overall["evidence_recall"], overall["has_answer"], overall["exact_match"]) == (0.25, 0.5, 0.25)
    assert (overall["judge"], scores.failed_judge_calls) == (1 / 3, 1)
    counts = {group: estimates["f1"].count for group, estimates in scores.groups.items()}
    assert counts == {"all": 4, "probes": 3, "unknown": 1, "verified": 2, "unverified": 2}
