"""Writes what another server needs to ask a model as we do: its tokenizer, its template, and how to decode."""

import contextlib
import json
import pathlib
import shutil
from collections.abc import Sequence

from ring_jax.console import warn
from ring_jax.data.chat import portable_template
from ring_jax.errors import RingError
from ring_jax.model.base import Base

_SENTENCEPIECE = "tokenizer.model"


def write_chat(base: Base, stop_ids: Sequence[int], longest_response: int, folder: pathlib.Path) -> None:
    tokenizer = base.json("tokenizer.json")
    shutil.copyfile(base.folder / "tokenizer.json", folder / "tokenizer.json")
    if tokenizer["model"].get("byte_fallback"):
        _copy_sentencepiece(base, folder)
    (folder / "chat_template.jinja").write_text(portable_template(base), encoding="utf-8")
    configs = {
        "tokenizer_config.json": {
            **{key: value for key, value in base.json("tokenizer_config.json").items() if key.endswith("_token")},
            # The plain class reads tokenizer.json as it is, whatever the model's class has become.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "padding_side": "left",
            # Beside a SentencePiece file, llama.cpp finds the chat markers only here.
            "added_tokens_decoder": {token.pop("id"): token for token in tokenizer["added_tokens"]},
        },
        "generation_config.json": {
            "do_sample": False,
            "temperature": 0.0,  # vLLM and llama.cpp read this, and not do_sample.
            "eos_token_id": stop_ids,
            "pad_token_id": stop_ids[0],
            "max_new_tokens": longest_response,
        },
    }
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config, indent=2) + "\n")


def _copy_sentencepiece(base: Base, folder: pathlib.Path) -> None:
    """llama.cpp merges such a vocabulary's pieces by their scores, which tokenizer.json does not have."""
    with contextlib.suppress(RingError):
        Base.fetch(base.name, base.revision, [_SENTENCEPIECE])
    if (base.folder / _SENTENCEPIECE).exists():
        shutil.copyfile(base.folder / _SENTENCEPIECE, folder / _SENTENCEPIECE)
    else:
        warn(f"Found no {_SENTENCEPIECE} in {base.name}. llama.cpp will tokenise wrongly, unless you add it.")
