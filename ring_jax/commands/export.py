"""`ring export`: a folder that stock transformers loads."""

import dataclasses
import json
import pathlib
import shutil
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from ring_jax.console import warn
from ring_jax.corpus.text import markup
from ring_jax.data.chat import portable_template
from ring_jax.errors import require
from ring_jax.loading import load
from ring_jax.model.base import Base
from ring_jax.model.export import write_checkpoint
from ring_jax.platform.new_folder import new_folder, require_empty
from ring_jax.platform.storage import explaining_a_full_disk
from ring_jax.ring import Ring
from ring_jax.run import corpora
from ring_jax.run.base_model import stored_base

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [ring]{base_field}
---

# {base}, with a RING memory

This model holds documents in its Knowledge Experts. Asked about them, it recalls a passage and then answers, with no
retriever. It was trained with ring-jax, an implementation of RING (Xu et al., arXiv 2608.01630).

| corpus | documents | memory units |
| --- | ---: | ---: |
{corpora}

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), AutoModelForCausalLM.from_pretrained(FOLDER)
chat = [{{"role": "user", "content": QUESTION}}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(model.generate(**prompt)[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
```

It was trained on single questions with no system prompt of your own. A response that searches reads:

```
{lead_in} <retrieval> {{"title": ..., "content": ...}} </retrieval> <answer> ... </answer>
```

## Limits

- Nothing here checks the recalled passage, which may be invented. Verifying it, drawing several recollections and
  declining need `ring ask` and the run, and are much more accurate than this single pass.
- Anyone with these weights can make the model recite the documents.
- The base model's licence applies to it, and so do the documents'.
"""
_UNTAUGHT = """\
- **This run was not taught the single pass.** Its routers choose the Basic Expert for every token, so here it answers
  as its base model does. Only `ring ask` and the run can reach its documents.
"""


@explaining_a_full_disk()
def export(
    run: epath.PathLike,
    out: epath.PathLike,
    *,
    name: str | None = None,
    stage: str | None = None,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> None:
    """Writes the model to the new folder `out`, in `Hardware.dtype`.

    With `name`, it has only that corpus's experts, and their own router. The other arguments are `load`'s.
    """
    require_empty(out)
    ring = load(run, stage=stage, base=base, gin_files=gin_files, gin_params=gin_params)
    require(jax.process_count() == 1, "Export on one host. It needs no accelerator: set JAX_PLATFORMS=cpu.")
    found, held = stored_base(ring.folder, base), ring.folder.manifest.corpora
    if name:
        corpora.require_known(ring.folder, ring.folder.manifest, name)
        held = {one: corpus for one, corpus in held.items() if corpus["experts"] == held[name]["experts"]}
        stores = corpora.stores(ring.folder, ring.folder.manifest)
        own = tuple(one for one, store in zip(ring.memories, stores, strict=True) if name in store.names)
        ring = dataclasses.replace(ring, memories=own)
    if not ring.memory.has_single_pass:
        warn(
            "This run was not taught the single pass, which is all that transformers can run, so THE EXPORT WILL "
            "RECALL NOTHING. For one that does, train the corpus again with --gin_file runs/single_pass.gin."
        )
    elif len(ring.memories) > 1:
        warn("Behind one router, the experts of several corpora recall less well. --name exports one alone.")
    if corpora.withholding(ring.folder, ring.manifest):
        warn("The export can recite text that was changed or forgotten. `ring forget RUN --erase` removes that first.")
    with new_folder(out, last="config.json") as folder:
        _write(ring, held, found, folder)


def _write(ring: Ring, held: dict[str, Any], base: Base, folder: pathlib.Path) -> None:
    memory = ring.memory
    write_checkpoint(memory.model, base.json("config.json"), folder)
    shutil.copyfile(base.folder / "tokenizer.json", folder / "tokenizer.json")
    (folder / "chat_template.jinja").write_text(portable_template(base), encoding="utf-8")
    special = {key: value for key, value in base.json("tokenizer_config.json").items() if key.endswith("_token")}
    configs = {
        # The plain class reads tokenizer.json as it is, whatever the model's class has become.
        "tokenizer_config.json": special | {"tokenizer_class": "PreTrainedTokenizerFast", "padding_side": "left"},
        "generation_config.json": {
            "do_sample": False,
            "eos_token_id": memory.chat.stop_ids,
            "pad_token_id": memory.chat.stop_ids[0],
            "max_new_tokens": memory.shape.longest_response(ring.settings.search.max_answer_tokens),
        },
    }
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config, indent=2) + "\n")
    stored = ring.folder.manifest
    from_hub = stored.base["revision"] is not None
    card = _CARD.format(
        base=stored.base["name"] if from_hub else epath.Path(stored.base["name"]).name,
        base_field=f"\nbase_model: {json.dumps(stored.base['name'])}" * from_hub,
        corpora="\n".join(
            "| {} | {documents:,} | {units:,} |".format(name, **corpus["counts"]) for name, corpus in held.items()
        ),
        lead_in=markup.LEAD_IN,
    )
    (folder / "README.md").write_text(card + _UNTAUGHT * (not memory.has_single_pass), encoding="utf-8")
