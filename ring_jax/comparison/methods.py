"""The methods' names. This imports no JAX, so that `--help` can list them."""

from collections.abc import Sequence

from ring_jax.errors import require

METHODS = {
    "ring": "the run alone",
    "ring-rag": "the run, with BM25's passages beside the one that it recalls",
    "base": "the base model, closed book",
    "oracle": "the gold unit in the prompt",
    "rag-bm25": "BM25's passages in the prompt",
    "rag-reader": "BM25's passages, read by the run's own reader",
    "rag-dense": "a dense retriever's passages in the prompt",
    "rag-rerank": "dense retrieval, and then a cross-encoder",
    "rag-hyde": "dense retrieval for a likely answer that the base model writes",
    "rag-rewrite": "dense retrieval for the base model's rewording of the question",
    "rag-sequence": "an answer for each passage, and the likeliest under all of them",
    "rag-token": "the passages' next-token distributions, mixed",
    "full": "all weights tuned on the corpus, and then on questions",
    "lora": "the same through LoRA",
    "p-rag": "the summed adapters of BM25's passages",
    "pt-rag": "those adapters, and their passages in the prompt",
    "dyp-rag": "adapters that a network writes for BM25's passages",
    "dypt-rag": "those adapters, and their passages in the prompt",
}
TRAINED = ("full", "lora", "p-rag", "pt-rag", "dyp-rag", "dypt-rag")
_GROUPS = {"default": [name for name in METHODS if name not in TRAINED], "all": [*METHODS]}


def methods_named(names: Sequence[str] | str | None, *, reader: bool = True) -> list[str]:
    """With no `reader`, a group leaves out the method that needs one."""
    groups = {key: [name for name in own if reader or name != "rag-reader"] for key, own in _GROUPS.items()}
    words = ["default"] if names is None else names.split(",") if isinstance(names, str) else names
    wanted = [name for word in words if (key := word.strip().lower()) for name in groups.get(key, [key])]
    for name in wanted or [""]:
        require(name in METHODS, f"There is no method {name!r}. There are: {', '.join([*METHODS, *_GROUPS])}.")
    return list(dict.fromkeys(wanted))
