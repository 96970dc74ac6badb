"""What the model cards of `ring share` and `ring export` have in common."""

import json
import pathlib
from collections.abc import Iterable

from ring_jax.run.manifest import Manifest

_OPENING = """\
---
library_name: {library}
pipeline_tag: text-generation
tags: [ring]{base_field}
---

# A RING memory for {base}

This holds documents in its weights. Asked about them, it recalls a passage and answers from it, with no retriever.
It was trained with ring-jax, an implementation of RING (Xu et al., arXiv 2608.01630).

| corpus | documents | memory units |
| --- | ---: | ---: |
{corpora}
"""


def opening(manifest: Manifest, names: Iterable[str], library: str) -> str:
    """The Hub's metadata, and these corpora. A base model's folder is named without its path."""
    base, from_hub = manifest.base["name"], manifest.base["revision"] is not None
    counts = {name: manifest.corpora[name]["counts"] for name in names}
    return _OPENING.format(
        library=library,
        base=base if from_hub else pathlib.PurePath(base).name,
        base_field=f"\nbase_model: {json.dumps(base)}" if from_hub else "",
        corpora="\n".join(f"| {name} | {one['documents']:,} | {one['units']:,} |" for name, one in counts.items()),
    )
