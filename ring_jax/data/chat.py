"""A model's tokenizer and chat template. Training and asking both go through this one class."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.sandbox
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from ring_jax.data.encoding import by_words
from ring_jax.errors import RingError, require
from ring_jax.model.base import Base

_USER, _ASSISTANT = "\ue000user\ue000", "\ue000assistant\ue000"
_DATE = datetime.date(2024, 7, 26)  # Fixed, so that the prompt a run was trained on is the prompt it is asked with.
_NO_TEMPLATE = "{{ bos_token }}Question: {{ messages[0].content }}\nResponse:\n"
_MOST_TURNS = 32


class Turn(NamedTuple):
    role: str
    """One of system, user and assistant."""
    content: str


History = tuple[Turn, ...]
"""The turns before a request, the oldest first."""


class Chat:
    """Turns text into tokens. Only the template can produce a marker: in a user's text, a marker is plain text."""

    def __init__(self, base: Base) -> None:
        spec, config = base.json("tokenizer.json"), base.json("tokenizer_config.json")
        require(spec, f"The base model {base.name} has no tokenizer.json. Save its fast tokenizer beside the weights.")
        spec |= {"truncation": None, "padding": None}
        self._marked = Tokenizer.from_str(json.dumps(spec))
        self._plain = Tokenizer.from_str(json.dumps(spec | {"added_tokens": []}))
        self._base, self._encode = base, by_words(self._plain, spec)
        markers = {token["content"]: token["id"] for token in spec["added_tokens"]}
        marker = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or r"\b\B")
        self._markers, self._marker = markers, re.compile(f"({marker.pattern})")

        @functools.lru_cache(4 * _MOST_TURNS)
        def around(*roles: str) -> list[str]:
            turns = [{"role": role, "content": _USER} for role in roles]
            return _render(base, config, turns, add_generation_prompt=True).split(_USER)

        self._around_turns = around
        question = {"role": "user", "content": _USER}
        before, _, after = _render(base, config, [question], add_generation_prompt=True).partition(_USER)
        # Tokenizers split at markers, so text between the two nearest ones tokenises as it would in the whole prompt.
        cut = max((match.end() for match in marker.finditer(before)), default=0)
        resume = min((match.start() for match in marker.finditer(after)), default=len(after))
        self._around = before[cut:], after[:resume]
        self._closing = self._marked.encode(after[resume:], add_special_tokens=False).ids
        self.opening: list[int] = self._marked.encode(before[:cut], add_special_tokens=False).ids
        """The tokens that every prompt starts with."""

        turn = _render(base, config, [question, {"role": "assistant", "content": _ASSISTANT}])
        ends = [markers[text] for text in marker.findall(turn.partition(_ASSISTANT)[2])[:1]]
        ends.append(markers.get(_token_text(config.get("eos_token"))))
        for name in ("generation_config.json", "config.json"):
            ids = base.json(name).get("eos_token_id")
            ends += ids if isinstance(ids, list) else [ids]
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(end for end in ends if end is not None))
        """The tokens that end a response. Training uses the first."""
        require(
            self.stop_ids, f"The base model {base.name} names no end-of-text token. Set eos_token_id in its config."
        )

    def prompt(self, text: str) -> list[int]:
        """One user turn, ready for the model's response."""
        return self.opening + self.encode(self._around[0] + text.strip() + self._around[1]) + self._closing

    def conversation(self, history: History, text: str, room: int) -> list[int]:
        """The same after earlier turns, of which the oldest are left out until it has at most `room` tokens."""
        system = "\n\n".join(turn.content for turn in history if turn.role == "system")
        spoken = [turn for turn in history if turn.role != "system"][-_MOST_TURNS:]
        prompt = self.prompt(text)
        for start in reversed(range(len(spoken) + 1)):
            kept = [*[Turn("system", system)] * bool(system), *spoken[start:], Turn("user", text)]
            if len(kept) > 1 and kept[bool(system)].role == "user":
                if not (longer := self._turns(kept)) or len(longer) > room:
                    break
                prompt = longer
        return prompt

    def _turns(self, turns: Sequence[Turn]) -> list[int] | None:
        """None if the template has no place for them all. Many insist that roles alternate."""
        runs = itertools.groupby(turns, lambda turn: turn.role)
        roles, texts = zip(
            *((role, "\n\n".join(one.content.strip() for one in run)) for role, run in runs), strict=True
        )
        try:
            around = self._around_turns(*roles)
        except RingError:
            return None
        tokens, plain = list[int](), ""
        for template, text in zip(around, [*texts, ""], strict=False):
            first, *rest = self._marker.split(template)
            plain += first
            for marker, following in zip(rest[::2], rest[1::2], strict=True):
                tokens, plain = [*tokens, *self.encode(plain), self._markers[marker]], following
            plain += text
        return tokens + self.encode(plain) if len(around) == len(texts) + 1 else None

    def encode(self, text: str) -> list[int]:
        return self._encode(text)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Also the characters that each token covers. Tokens that share a character each cover all of it."""
        encoding = self._plain.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._marked.decode(list(tokens), skip_special_tokens=True)

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds. Of several that spell one character, the last has it."""
        stream = DecodeStream(skip_special_tokens=True)
        return [stream.step(self._marked, token) or "" for token in tokens]

    def spellings(self, vocab: int) -> list[str]:
        """The text of each token, as it reads after another."""
        anchor = self.encode("a")
        skipped = len(self.decode(anchor))
        return [text[skipped:] for text in self._marked.decode_batch([[*anchor, token] for token in range(vocab)])]

    def measure(self, texts: list[str]) -> list[int]:
        return [len(encoding) for encoding in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

    def __reduce__(self) -> tuple[Any, ...]:  # For the processes that make batches.
        return Chat, (self._base,)


def _template(base: Base) -> str:
    file = base.folder / "chat_template.jinja"
    stored = (
        file.read_text(encoding="utf-8") if file.exists() else base.json("tokenizer_config.json").get("chat_template")
    )
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}["default"]
    return stored or _NO_TEMPLATE


def portable_template(base: Base) -> str:
    """The template, with what `_render` fixes written into it."""
    fixed = f'{{% set enable_thinking = false %}}{{% set date_string = "{_DATE:%d %b %Y}" %}}'
    return f"{fixed}\n{_template(base)}"


def _render(base: Base, config: dict[str, Any], messages: list[dict[str, str]], **options: bool) -> str:
    template = _template(base)

    def fail(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        # `generation` blocks only mark a response for transformers; masks here come from lengths.
        return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", template)).render(
            messages=messages,
            enable_thinking=False,
            raise_exception=fail,
            strftime_now=_DATE.strftime,
            **{key: _token_text(value) for key, value in config.items() if key.endswith("_token")},
            **options,
        )
    except Exception as error:  # A template can raise whatever its expressions do.
        raise RingError(f"The chat template of {base.name} cannot be rendered: {error}") from None


def _token_text(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token or ""
