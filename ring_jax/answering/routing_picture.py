"""Shows which expert each token used, as text and as SVG."""

import dataclasses
import html
import itertools
import unicodedata

import numpy as np
from jaxtyping import Int

from ring_jax.model.experts import BASIC

_BASIC_COLOUR = "#d5d9de"
_KNOWLEDGE_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_WIDTH, _MARGIN, _CHARACTER, _LINE, _BANDS = 880, 12, 8, 20, 30


@dataclasses.dataclass(frozen=True, eq=False)
class RoutingPicture:
    tokens: list[str]
    """The question's and then the response's. The chat template's markers are empty."""
    layers: range
    experts: Int[np.ndarray, "layer token"]
    """0 is the Basic Expert, and Knowledge Experts count from 1."""
    corpora: tuple[str, ...] = ()
    """What each Knowledge Expert holds."""

    def _name(self, expert: int) -> str:
        return "Basic Expert" if expert == BASIC else f"Knowledge Expert {expert} ({self.corpora[expert - 1]})"

    def __str__(self) -> str:
        """A line for each run of tokens with the same commonest expert, and that expert's share of their choices."""
        commonest = [int(np.bincount(column).argmax()) for column in self.experts.T]
        width, lines = max(len(self._name(expert)) for expert in commonest), []
        for expert, run in itertools.groupby(range(len(commonest)), commonest.__getitem__):
            places = [*run]
            text = _visible("".join(self.tokens[place] for place in places)).strip() or "(a chat marker)"
            lines.append(f"{self._name(expert):<{width}} {np.mean(self.experts[:, places] == expert):>5.0%}  {text}")
        return "\n".join(lines)

    def svg(self) -> str:
        parts, y = [], _MARGIN
        for expert in np.unique(self.experts):
            parts += [_box(_MARGIN, y, 14, 14, expert), _text(_MARGIN + 20, y + 12, self._name(expert))]
            y += _LINE
        parts.append(_text(_MARGIN, y + 12, f"Above each token, layers {self.layers[-1]} (top) to {self.layers[0]}."))
        x, y, band = _MARGIN, y + 2 * _LINE, _BANDS / len(self.layers)
        for token, experts in zip(self.tokens, self.experts.T, strict=True):
            width = _CHARACTER * max(1, _columns(token))
            if x + width > _WIDTH - _MARGIN:
                x, y = _MARGIN, y + _BANDS + _LINE + 6
            parts += [_box(x, y + row * band, width - 1, band, expert) for row, expert in enumerate(experts[::-1])]
            parts.append(_text(x, y + _BANDS + 14, token))
            x += width
        size = f'width="{_WIDTH}" height="{y + _BANDS + _LINE + _MARGIN}"'
        style = "font:13px monospace;background:white;white-space:pre"
        return f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="{style}">{"".join(parts)}</svg>\n'

    def _repr_html_(self) -> str:
        return self.svg()


def _visible(text: str) -> str:
    """Neither a terminal nor XML should meet a control character."""
    return "".join(character if character.isprintable() else " " for character in text)


def _columns(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def _text(x: float, y: float, text: str) -> str:
    return f'<text x="{x}" y="{y}" xml:space="preserve">{html.escape(_visible(text))}</text>'


def _box(x: float, y: float, width: float, height: float, expert: int) -> str:
    colour = _BASIC_COLOUR if expert == BASIC else _KNOWLEDGE_COLOURS[(expert - 1) % len(_KNOWLEDGE_COLOURS)]
    return f'<rect x="{x}" y="{y:g}" width="{width}" height="{height:g}" fill="{colour}"/>'
