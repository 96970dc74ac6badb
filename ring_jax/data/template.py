"""A model's chat template, mended so that a prompt never changes, and a response holds no reasoning and ends."""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import jinja2
import jinja2.sandbox

from ring_jax.errors import RingError, require
from ring_jax.model.base import Base

THINK, END_THINK = "<think>", "</think>"

DATE = datetime.date(2024, 7, 26)  # Fixed, so that the prompt a run was trained on is the prompt it is asked with.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_SLOT = re.compile("\ue000([0-9]+)\ue000")
# With no token for the start of a text, the end of one is what the model has seen there.
_PLAIN = (
    "{{ bos_token or eos_token }}{% for message in messages %}"
    "{{ {'system': '', 'user': 'Question: ', 'assistant': 'Response: '}[message.role] + message.content + '\\n' }}"
    "{% endfor %}{{ 'Response:' if add_generation_prompt else '' }}"
)
_RUNNING_ON = "\n\n", "\nQuestion:"
_FIRST_PLAIN = "{{ bos_token }}Question: {{ messages[0].content }}\nResponse:\n"


@dataclasses.dataclass(frozen=True)
class Template:
    base: Base
    source: str
    stop_ids: tuple[int, ...] = ()
    stop_texts: tuple[str, ...] = ()
    """A model that is asked in plain text seldom ends its document, so its response ends at any of these."""
    unlearned: str | None = None
    """The marker for which the model's own template was set aside."""
    ending: str = ""
    """What is added to a prompt, to close a think block."""

    @classmethod
    def of(cls, base: Base, markers: Mapping[str, int]) -> Self:
        own = _stored(base)
        template = cls(base, own or (_FIRST_PLAIN if base.unmended else _PLAIN))
        named = [markers.get(template._special_tokens.get("eos_token", ""))]
        for name in ("generation_config.json", "config.json"):
            ids = base.json(name).get("eos_token_id")
            named += ids if isinstance(ids, list) else [ids]
        stops = [one for one in named if one is not None]

        after = template._render([("user", _slot(0)), ("assistant", _slot(1))]).partition(_slot(1))[2]
        # Gemma has markers for runs of white space.
        ends = marker_pattern([text for text in markers if text.strip()]).findall(after)
        if ends and stops and not base.unmended and not any(markers[end] in stops for end in ends):
            # A pretrained model is often published with its chat model's template, whose markers it has never seen.
            # With the head frozen it cannot learn to write them, and nor would transformers stop at them.
            return cls(base, _PLAIN, tuple(dict.fromkeys(stops)), _RUNNING_ON, ends[0])
        stops = [markers[end] for end in ends[:1]] + stops
        require(stops, f"The base model {base.name} names no end-of-text token. Set eos_token_id in its config.")
        texts = _RUNNING_ON if template.source == _PLAIN else ()
        return cls(base, template.source, tuple(dict.fromkeys(stops)), texts, ending=template._past_reasoning())

    @property
    def as_trained(self) -> Self:
        return dataclasses.replace(self, ending="") if self.base.unmended else self

    def around(self, roles: Sequence[str]) -> tuple[list[str], list[int]]:
        """A prompt's own text, and between each two parts the number of a turn. Some templates move the system's."""
        turns = [(role, _slot(number)) for number, role in enumerate(roles)]
        parts = _SLOT.split(self._render(turns, add_generation_prompt=True) + self.ending)
        return parts[::2], [*map(int, parts[1::2])]

    @property
    def portable(self) -> str:
        """For other programs, with all that is fixed or mended here written into it."""
        fixed = f'{{% set enable_thinking = false %}}{{% set date_string = "{DATE:%d %b %Y}" %}}\n'
        source = _TODAY.sub(lambda call: json.dumps(DATE.strftime(call[2])), self.source)
        if self.ending:  # Jinja drops a template's last newline.
            source = source.removesuffix("\n") + f'{{{{ {json.dumps(self.ending)} if add_generation_prompt else "" }}}}'
        return fixed + source

    def _past_reasoning(self) -> str:
        """An empty think block, or the rest of one, for a model that reasons whatever `enable_thinking` says."""
        question = "user", _slot(0)
        after = self._render([question], add_generation_prompt=True).rpartition(_slot(0))[2]
        if after.rstrip().endswith(THINK):
            return f"\n{END_THINK}\n\n"
        # Some leave it to the model to open the block. They show it by taking the reasoning out of a response.
        shown = self._render([question, ("assistant", f"{THINK}{_slot(1)}{END_THINK}{_slot(2)}")])
        if _slot(2) in shown and _slot(1) not in shown and END_THINK not in after:
            return f"{THINK}\n\n{END_THINK}\n\n"
        return ""

    @functools.cached_property
    def _special_tokens(self) -> dict[str, Any]:
        named = (
            (key, token) for key, token in self.base.json("tokenizer_config.json").items() if key.endswith("_token")
        )
        return {key: token["content"] if isinstance(token, dict) else token or "" for key, token in named}

    def _render(self, turns: Sequence[tuple[str, str]], **options: bool) -> str:
        try:
            return _compiled(self.source).render(
                messages=[{"role": role, "content": content} for role, content in turns],
                enable_thinking=False,
                raise_exception=_fail,
                strftime_now=DATE.strftime,
                **self._special_tokens,
                **options,
            )
        except Exception as error:  # A template can raise whatever its expressions do.
            raise RingError(f"The chat template of {self.base.name} cannot be rendered: {error}") from None


def marker_pattern(markers: Sequence[str]) -> re.Pattern[str]:
    either = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or r"\b\B"
    return re.compile(f"({either})")


def _slot(number: int) -> str:
    """Stands for a turn's text, which a template is never shown: so a user's `/think` cannot switch its mode."""
    return f"\ue000{number}\ue000"


def _stored(base: Base) -> str | None:
    file = base.folder / "chat_template.jinja"
    stored = (
        file.read_text(encoding="utf-8") if file.exists() else base.json("tokenizer_config.json").get("chat_template")
    )
    return {entry["name"]: entry["template"] for entry in stored}["default"] if isinstance(stored, list) else stored


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # `generation` blocks only mark a response for transformers; masks here come from lengths.
    return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation\b", r"\1with", source))


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
