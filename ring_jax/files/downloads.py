"""Fetches files from the Hugging Face Hub."""

from collections.abc import Sequence
from typing import Any

import huggingface_hub
from huggingface_hub.utils import tqdm

_QUIET_SECONDS = 2


class _LateBar(tqdm):
    """The Hub draws its bars even for files that are cached. This one shows only if there is a wait."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": _QUIET_SECONDS})

    def display(self, *args: Any, **options: Any) -> bool:  # A new description is drawn whatever the delay.
        return self.format_dict["elapsed"] >= _QUIET_SECONDS and super().display(*args, **options)


def snapshot(name: str, revision: str | None, patterns: Sequence[str]) -> str:
    """The cache's folder, which then has the files that match."""
    return huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[*patterns], tqdm_class=_LateBar)


def cause_of(error: Exception) -> str:
    """On one line. The Hub's errors open with a status and a request's id, and give the cause further down."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    return " ".join(lines[1:] if "Request ID" in lines[0] and lines[1:] else lines)[:600].rstrip(".")
