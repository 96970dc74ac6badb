"""Keeps a model's replies on disk, so that a stopped job does not pay for them twice."""

import functools
import hashlib
import json
import uuid
from collections.abc import Callable, Iterator, Sequence

from etils import epath

from ring_jax.endpoint.replies import Generate
from ring_jax.errors import RingError
from ring_jax.files.storage import LiteralPath


def cached(
    generate: Generate,
    folder: epath.PathLike,
    identity: str,
    *,
    save_every: int = 256,
    usable: Callable[[str], object] = lambda reply: True,
) -> Generate:
    """Wraps `generate` so that each prompt is answered once, in this process or a later one.

    `identity` names everything but the prompt that shapes a reply: the model and its sampling settings. A kill loses
    at most `save_every` replies. Failed calls are not kept, so they are tried again. So is a prompt whose reply on disk
    is not `usable`.
    """
    store = _Store(epath.Path(folder) / _digest(identity), usable)

    def generate_once(prompts: Sequence[str]) -> list[str | None]:
        keys = [_digest(prompt) for prompt in prompts]
        distinct = dict(zip(keys, prompts, strict=True))
        missing = [(key, prompt) for key, prompt in distinct.items() if key not in store.replies]
        for start in range(0, len(missing), save_every):
            batch = dict(missing[start : start + save_every])
            replies = generate(list(batch.values()))
            store.add({key: reply for key, reply in zip(batch, replies, strict=True) if reply is not None})
        return [store.replies.get(key) for key in keys]

    return generate_once


class _Store:
    """Replies by key. Each batch is a new file: object stores cannot append, and writers then need no lock."""

    def __init__(self, folder: epath.Path, usable: Callable[[str], object]) -> None:
        self._folder, self._usable = folder, usable

    # Lazy, so that building a client touches no storage before its caller has checked the folder.
    @functools.cached_property
    def replies(self) -> dict[str, str]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            files = sorted(LiteralPath(self._folder).glob("*.jsonl"))
            return {key: reply for file in files for key, reply in _rows(file) if self._usable(reply)}
        except OSError as error:
            raise self._unusable(error) from error

    def add(self, replies: dict[str, str]) -> None:
        if not replies:
            return
        lines = "".join(json.dumps({"key": key, "reply": reply}) + "\n" for key, reply in replies.items())
        try:
            (self._folder / f"{uuid.uuid4().hex}.jsonl").write_text(lines)
        except OSError as error:
            raise self._unusable(error) from error
        self.replies.update(replies)

    def _unusable(self, error: OSError) -> RingError:
        return RingError(f"Cannot keep replies in {self._folder}: {error}. Choose a writable folder with free space.")


def _rows(file: epath.Path) -> Iterator[tuple[str, str]]:
    for line in file.read_bytes().splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue  # A kill cut this line short. No prefix of a JSON object parses, so none is mistaken for a reply.
        yield row["key"], row["reply"]


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
