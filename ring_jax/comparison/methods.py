"""Every method of a comparison, as one record. This imports no JAX, so that `--help` can list them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ring_jax.comparison.settings import Comparison
from ring_jax.errors import require

Rivals = Any
"""`rivals.py` has the parts that a method is built from. It imports this file, and JAX."""

_OF_ENCODER = ("encoder", "query_prefix", "passage_prefix", "query_tokens")
_OF_RERANKER = ("reranker", "candidates", "reranked")


@dataclasses.dataclass(frozen=True)
class Rival:
    description: str
    build: Callable[[Rivals], Any]
    depends_on: Callable[[Rivals], Any] = lambda _: None
    """What its kept answers depend on, beside the questions, the units, the base model and this code."""
    uses_run: bool = False
    """They depend on the run's weights too."""
    needs_reader: bool = False
    trains: bool = False
    takes_questions: Callable[[Comparison], bool] = lambda _: False
    """Whether it trains on the training questions, under these settings."""
    slow: bool = False
    """It has the base model write more than once for an answer, so `default` leaves it out, as it does what trains."""

    @property
    def embeds(self) -> bool:
        return self.depends_on in (_dense, _reranked, _marginal)


def _bm25(r: Rivals) -> Any:
    return r.retrieval_inputs(without=_OF_ENCODER + _OF_RERANKER)


def _dense(r: Rivals) -> Any:
    return r.retrieval_inputs(without=_OF_RERANKER)


def _reranked(r: Rivals) -> Any:
    return r.retrieval_inputs()


def _marginal(r: Rivals) -> Any:
    return _dense(r), r.settings.marginal, r.settings.marginal.steps and r.streams.data.report["checksum"]


def _trains_jointly(settings: Comparison) -> bool:
    return settings.marginal.steps > 0


def _adapters(r: Rivals) -> Any:
    return _bm25(r), r.settings.parametric


def _translator(r: Rivals) -> Any:
    return _adapters(r), r.settings.translation


METHODS = {
    "ring": Rival("the run alone", lambda r: r.ring, uses_run=True),
    "ring-rag": Rival(
        "the run, with BM25's passages beside the one that it recalls",
        lambda r: r.with_bm25(r.ring),
        _bm25,
        uses_run=True,
    ),
    "base": Rival("the base model, closed book", lambda r: r.prompted()),
    "oracle": Rival("the gold unit, for the run's reader", lambda r: r.oracle(), _bm25, uses_run=True),
    "rag-bm25": Rival("BM25's passages in the prompt", lambda r: r.with_bm25(r.prompted()), _bm25),
    "rag-reader": Rival(
        "BM25's passages, read by the run's own reader",
        lambda r: r.with_bm25(r.quoting()),
        _bm25,
        uses_run=True,
        needs_reader=True,
    ),
    "rag-pick": Rival(
        "BM25's candidates, with the run's own pick and reader", lambda r: r.picking(), uses_run=True, needs_reader=True
    ),
    "rag-dense": Rival(
        "a dense retriever's passages, for the run's reader", lambda r: r.dense(), _dense, uses_run=True
    ),
    "rag-hybrid": Rival(
        "BM25's and the dense retriever's rankings, fused", lambda r: r.hybrid(), _dense, uses_run=True
    ),
    "rag-rerank": Rival("dense retrieval, and then a cross-encoder", lambda r: r.reranked(), _reranked, uses_run=True),
    "rag-hyde": Rival(
        "dense retrieval for a likely answer that the base model writes",
        lambda r: r.hyde(),
        _dense,
        uses_run=True,
        slow=True,
    ),
    "rag-rewrite": Rival(
        "dense retrieval for the base model's rewording of the question",
        lambda r: r.rewriting(),
        _dense,
        uses_run=True,
        slow=True,
    ),
    "rag-sequence": Rival(
        "an answer for each passage, and the likeliest under all of them",
        lambda r: r.marginal(by_token=False),
        _marginal,
        takes_questions=_trains_jointly,
        slow=True,
    ),
    "rag-token": Rival(
        "the passages' next-token distributions, mixed",
        lambda r: r.marginal(by_token=True),
        _marginal,
        takes_questions=_trains_jointly,
        slow=True,
    ),
    "full": Rival(
        "all weights tuned on the corpus, and then on questions",
        lambda r: r.tuned(low_rank=False),
        lambda r: r.tuning_inputs(low_rank=False),
        trains=True,
        takes_questions=lambda _: True,
    ),
    "lora": Rival(
        "the same through LoRA",
        lambda r: r.tuned(low_rank=True),
        lambda r: r.tuning_inputs(low_rank=True),
        trains=True,
        takes_questions=lambda _: True,
    ),
    "p-rag": Rival(
        "the summed adapters of BM25's passages", lambda r: r.parametric(in_prompt=False), _adapters, trains=True
    ),
    "pt-rag": Rival(
        "those adapters, and their passages in the prompt",
        lambda r: r.parametric(in_prompt=True),
        _adapters,
        trains=True,
    ),
    "dyp-rag": Rival(
        "adapters that a network writes for BM25's passages",
        lambda r: r.translated(in_prompt=False),
        _translator,
        trains=True,
    ),
    "dypt-rag": Rival(
        "those adapters, and their passages in the prompt",
        lambda r: r.translated(in_prompt=True),
        _translator,
        trains=True,
    ),
}


def methods_named(names: Sequence[str] | str | None, *, reader: bool = True) -> list[str]:
    """With no `reader`, a group leaves out the methods that need one."""
    possible = [name for name, rival in METHODS.items() if reader or not rival.needs_reader]
    quick = [name for name in possible if not (METHODS[name].trains or METHODS[name].slow)]
    groups = {"default": quick, "all": possible}
    words = ["default"] if names is None else names.split(",") if isinstance(names, str) else names
    wanted = [name for word in words if (key := word.strip().lower()) for name in groups.get(key, [key])]
    for name in wanted or [""]:
        require(name in METHODS, f"There is no method {name!r}. There are: {', '.join([*METHODS, *groups])}.")
    return list(dict.fromkeys(wanted))
