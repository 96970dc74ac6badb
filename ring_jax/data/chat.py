"""A model's tokenizer and chat template. Training and asking both go through this one class."""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from ring_jax.data.encoding import by_words, without_first_space
from ring_jax.data.template import END_THINK, THINK, Template, marker_pattern
from ring_jax.errors import RingError, require
from ring_jax.model.base import Base

_MOST_TURNS = 32


class Turn(NamedTuple):
    role: str
    """One of system, user and assistant."""
    content: str


History = tuple[Turn, ...]
"""The turns before a request, the oldest first."""


class _Frame(NamedTuple):
    """A prompt of one turn. Tokenizers split at markers, so only the text between the two nearest ones changes."""

    opening: list[int]
    before: str
    after: str
    closing: list[int]


class Chat:
    """Turns text into tokens. Only the template can produce a marker: in a user's text, a marker is plain text."""

    def __init__(self, base: Base) -> None:
        spec = base.json("tokenizer.json")
        require(spec, f"The base model {base.name} has no tokenizer.json. Save its fast tokenizer beside the weights.")
        added = spec["added_tokens"]
        for token in added:
            token["special"] &= token["content"] not in (THINK, END_THINK)  # Or `decode` would hide them from `reply`.
        spec |= {"truncation": None, "padding": None}
        self._base, self._marked = base, Tokenizer.from_str(json.dumps(spec))
        spec |= {"added_tokens": []}
        self._plain = Tokenizer.from_str(json.dumps(spec))
        self._encode = by_words(self._plain, spec)
        unspaced, self._spaces_after_markers = (None, True) if base.unmended else without_first_space(spec)
        self._unspaced = unspaced and Tokenizer.from_str(json.dumps(unspaced))

        self._markers = {token["content"]: token["id"] for token in added}
        self._marker = marker_pattern([*self._markers])
        self._swallows = {
            side: {token["id"] for token in added if token[side] and not base.unmended} for side in ("lstrip", "rstrip")
        }
        self.template = Template.of(base, self._markers)
        self._around = functools.lru_cache(4 * _MOST_TURNS)(self.template.around)
        self._trained, self._answered = self._frame(self.template.as_trained), self._frame(self.template)
        self.opening: list[int] = self._trained.opening
        """The tokens that every prompt starts with."""
        marked, bare = (self._marked.encode("a", add_special_tokens=one).ids for one in (True, False))
        self.start: list[int] = marked[: marked.index(bare[0])] or (
            self.opening[:1] if base.family.needs_start_token else []
        )
        """What goes before a text that is not in a prompt: the start token that the model was pretrained with."""
        self.stop_ids: tuple[int, ...] = self.template.stop_ids
        """The tokens that end a response. Training uses the first."""

    def _frame(self, template: Template) -> _Frame:
        parts = template.around(["user"])[0]
        require(len(parts) > 1, f"The chat template of {self._base.name} has no place for a user's text.")
        before, after = parts[0], parts[-1]
        cut = max((match.end() for match in self._marker.finditer(before)), default=0)
        resume = min((match.start() for match in self._marker.finditer(after)), default=len(after))
        ends = (self._marked.encode(text, add_special_tokens=False).ids for text in (before[:cut], after[resume:]))
        return _Frame(next(ends), before[cut:], after[:resume], next(ends))

    def prompt(self, text: str) -> list[int]:
        """One user turn, ready for the model's response."""
        return self._framed(self._trained, text)

    def _framed(self, frame: _Frame, text: str) -> list[int]:
        return self._joined(frame.opening, frame.before + text.strip() + frame.after, frame.closing)

    def _joined(self, left: list[int], text: str, right: list[int]) -> list[int]:
        """With the text as it is tokenised between the marker that ends `left` and the one that starts `right`."""
        if left and left[-1] in self._swallows["rstrip"]:
            text = text.lstrip()
        if right and right[0] in self._swallows["lstrip"]:
            text = text.rstrip()
        if left and self._unspaced and not self._spaces_after_markers:
            return left + self._unspaced.encode(text, add_special_tokens=False).ids + right
        return left + self._encode(text) + right

    def conversation(self, history: History, text: str, room: int) -> list[int]:
        """A prompt for the base model. The oldest turns are left out until it has at most `room` tokens.

        The system message and the request never are, so it may be longer.
        """
        system = "\n\n".join(turn.content for turn in history if turn.role == "system")
        spoken = [turn for turn in history if turn.role != "system"][-_MOST_TURNS:]

        def with_system(turns: Sequence[Turn]) -> list[int] | None:
            # A template with no system role has its text at the head of the first user turn.
            ways = [[Turn(role, system), *turns] for role in ("system", "user")] if system else [turns]
            return next(filter(None, map(self._turns, ways)), None)

        prompt = with_system([Turn("user", text)]) if system else None
        prompt = prompt or self._framed(self._answered, f"{system}\n\n{text}")
        for start in reversed(range(len(spoken))):
            if spoken[start].role == "user":
                if not (longer := with_system([*spoken[start:], Turn("user", text)])) or len(longer) > room:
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
            around, order = self._around(roles)
        except RingError:
            return None
        tokens, plain = list[int](), ""
        for template, text in zip(around, [*(texts[number] for number in order), ""], strict=True):
            first, *rest = self._marker.split(template)
            plain += first
            for marker, following in zip(rest[::2], rest[1::2], strict=True):
                tokens, plain = self._joined(tokens, plain, [self._markers[marker]]), following
            plain += text
        return self._joined(tokens, plain, []) if len(set(order)) == len(texts) else None

    def has_ended(self, tokens: Sequence[int]) -> bool:
        """Whether a response came to its own end."""
        return tokens[-1] in self.stop_ids or any(stop in self.decode(tokens) for stop in self.template.stop_texts)

    def left_thinking(self, tokens: Sequence[int]) -> bool:
        """Whether a response to `prompt` was cut off inside a think block that an unmended template had opened."""
        return self._trained != self._answered and not self.has_ended(tokens) and END_THINK not in self.decode(tokens)

    def reply(self, tokens: Sequence[int], *, finished: bool = True) -> str:
        """What a user is shown of a response. Until it is `finished`, only what no later token can take back."""
        text = self.decode(tokens)
        for stop in self.template.stop_texts:
            text = text.partition(stop)[0]
            if not finished and stop.startswith(last := text[text.rfind("\n") :]):
                text = text.removesuffix(last)
        text = text.strip()
        # A model that always reasons may do so after its block was closed, and then close it again.
        if not finished and (self.template.ending or THINK.startswith(text)):
            return ""
        if text.startswith(THINK) or (self.template.ending and END_THINK in text):
            return text.partition(END_THINK)[2].strip()
        return text

    def encode(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text. Here one that starts with white space gets no more."""
        if self._unspaced:
            return self.encode_with_offsets(text)[0]
        return self._encode(text)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Also the characters that each token covers. Tokens that share a character each cover all of it."""
        tokenizer = self._unspaced if self._unspaced and text[:1].isspace() else self._plain
        encoding = tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        if self._unspaced:
            return [*map(self.encode, texts)]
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


def portable_template(base: Base) -> str:
    """The template that gives other programs the prompts that the run was trained on."""
    return Chat(base).template.as_trained.portable
