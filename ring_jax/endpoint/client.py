"""A client for any OpenAI-compatible chat endpoint."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etils import epath

from ring_jax.endpoint.cache import cached
from ring_jax.endpoint.replies import Generate, without_thinking
from ring_jax.errors import RingError, require
from ring_jax.settings.data import Endpoint

_log = logging.getLogger(__name__)

_CALLS_PER_WORKER = 16  # In a batch: enough that workers seldom idle while the slowest call ends.
_SHORTEST_REAL_KEY = 12
# OpenAI's reasoning models take only this name for max_tokens. Other servers may not know it, and then set no limit.
_NEWER_LIMIT = "max_completion_tokens"


@dataclasses.dataclass(frozen=True)
class _Failure:
    """Why a call failed. A value and not an exception, so that no traceback can carry the request's headers."""

    reason: str
    fix: str
    names_newer_limit: bool = False


class Client:
    """A `Generate` that calls `endpoint`, and keeps its replies in the folder `cache` if one is given.

    A call that still fails after its retries gives None. An endpoint that answers nothing raises `RingError`: it is
    checked before the first call, and again after a batch in which every call failed.
    """

    def __init__(self, endpoint: Endpoint, cache: epath.PathLike | None = None) -> None:
        self.endpoint = endpoint
        self._url = endpoint.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        sampling = {"temperature": endpoint.temperature, "max_tokens": endpoint.max_tokens}
        self._settings = {"model": endpoint.model} | {name: x for name, x in sampling.items() if x is not None}
        self._batch_size = _CALLS_PER_WORKER * endpoint.concurrency
        self._answering = False
        self._generate: Generate = self._ask
        if cache is not None:
            identity = json.dumps([self._url, self._settings], sort_keys=True)
            self._generate = cached(self._ask, cache, identity, save_every=self._batch_size, usable=without_thinking)

    def __call__(self, prompts: Sequence[str]) -> list[str | None]:
        return self._generate(prompts)

    def check(self) -> None:
        """Makes one short call, and raises a `RingError` that names the cause if it fails."""
        (outcome,) = self._send_all(["Reply with one word: ready"])
        if isinstance(outcome, _Failure) and outcome.names_newer_limit and "max_tokens" in self._settings:
            self._settings[_NEWER_LIMIT] = self._settings.pop("max_tokens")
            return self.check()
        if isinstance(outcome, _Failure):
            raise RingError(f"Cannot use {self.endpoint.model} at {self.endpoint.url}: {outcome.reason}. {outcome.fix}")
        self._answering = True

    def _ask(self, prompts: Sequence[str]) -> list[str | None]:
        replies: list[str | None] = []
        for start in range(0, len(prompts), self._batch_size):
            if not self._answering:
                self.check()
            outcomes = self._send_all(prompts[start : start + self._batch_size])
            failures = [outcome for outcome in outcomes if isinstance(outcome, _Failure)]
            if failures:
                cause = f"{failures[0].reason}. {failures[0].fix}"
                _log.warning("%d of %d calls to %s failed: %s", len(failures), len(outcomes), self._url, cause)
            self._answering = len(failures) < len(outcomes)
            replies += [None if isinstance(outcome, _Failure) else outcome for outcome in outcomes]
        return replies

    def _send_all(self, prompts: Sequence[str]) -> list[str | _Failure]:
        import openai  # It takes a second, and most runs have no endpoint.

        key, own = self._key(), self.endpoint
        # Nothing of OpenAI's own variables may reach another server, so each header that they would fill is named.
        left_out = ["OpenAI-Organization", "OpenAI-Project", *([] if key else ["Authorization"])]
        headers = dict.fromkeys(left_out, openai.omit)

        def send(prompt: str) -> str | _Failure:
            body: Any = self._settings | {"messages": [{"role": "user", "content": prompt}]}
            try:
                return self._read(client.chat.completions.with_raw_response.create(**body, extra_headers=headers).text)
            except openai.APIStatusError as error:
                return self._refusal(error.status_code, error.response.text)
            except openai.APIConnectionError as error:
                reason = f"no reply ({type(error).__name__}: {self._quote(str(error.__cause__ or error))})"
                return _Failure(reason, "Check that the server is up, and Endpoint.url and Endpoint.timeout.")

        root = self._url.removesuffix("/chat/completions")
        with (
            openai.OpenAI(base_url=root, api_key=key or "none", timeout=own.timeout, max_retries=own.retries) as client,
            ThreadPoolExecutor(own.concurrency) as pool,
        ):
            return [*pool.map(send, prompts)]

    def _read(self, body: str) -> str | _Failure:
        try:
            choice = json.loads(body)["choices"][0]
            reply, cut_off = choice["message"].get("content"), choice.get("finish_reason") == "length"
        except (ValueError, LookupError, TypeError, AttributeError):
            return _Failure("the reply is not a chat completion", "Set Endpoint.url to the API's root, such as /v1.")
        if cut_off and not (isinstance(reply, str) and without_thinking(reply)):
            fix = "Raise Endpoint.max_tokens, which also counts a model's reasoning."
            return _Failure("the model ran out of tokens before it answered", fix)
        if not isinstance(reply, str):
            return _Failure("the reply holds no text", "If the model reasons first, raise Endpoint.max_tokens.")
        # Replies are stored. Local servers take placeholder keys such as "none", which may be a word of a true reply.
        key = self._key()
        return reply.replace(key, "[key]") if len(key) >= _SHORTEST_REAL_KEY else reply

    def _refusal(self, status: int, text: str) -> _Failure:
        variable = self.endpoint.key_variable
        if status in (401, 403):
            # The body is left out: servers quote parts of the key in it, which no search for the whole would find.
            cause = f"the key in {variable} was refused" if self._key() else f"{variable} is not set"
            return _Failure(f"{cause} (HTTP {status})", f"Put a key that may use this model in {variable}.")
        with contextlib.suppress(ValueError):
            text = json.dumps(json.loads(text), ensure_ascii=False)  # Undoes escapes that would disguise the key.
        reason = f"HTTP {status} {self._quote(text)}".rstrip()
        if status in (408, 409, 429) or status >= 500:
            return _Failure(reason, "Check Endpoint.model, your quota and the server's log, then try again.")
        fix = "Check Endpoint.model, and that Endpoint.url is the API's root, such as /v1."
        blamed = [name for name in ("temperature", "max_tokens") if name in text.replace(_NEWER_LIMIT, "max_tokens")]
        if len(blamed) == 1:  # A server that names both is quoting the whole request.
            fix = f"Change Endpoint.{blamed[0]}. None leaves it to the server."
        return _Failure(reason, fix, names_newer_limit=_NEWER_LIMIT in text)

    def _quote(self, text: str) -> str:
        """Someone else's message, made safe to show. It is cut last, since a cut key would not be found."""
        key = self._key()
        return " ".join((text.replace(key, "[key]") if key else text).split())[:300]

    def _key(self) -> str:
        key = os.environ.get(self.endpoint.key_variable, "").strip()
        # The HTTP library would quote a malformed header in its own error.
        require(
            re.fullmatch(r"[\w.~+/=:|@!#$%&*^-]*", key, re.ASCII),
            f"{self.endpoint.key_variable} holds a space, a quote or another character that no key has. Set it again.",
        )
        return key
