"""What the base model is pretrained on.

Most texts are about a town of their own, which teaches reading. The rest are about a few towns that keep coming back,
which teaches attention to fetch what recalling a fact needs, as a real model's does. No injected name occurs.
"""

import random

from benchmarks.facts import language, world
from ring_jax.corpus.text import markup
from ring_jax.search.reading import reading_prompt

START, END = "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_KINDS = {"reading": 8, "worked example": 8, "record": 1, "closed book": 1, "general": 2}
_KNOWN_TOWNS, _KNOWN_SHARE = 24, 0.25


def sample_text(rng: random.Random) -> str:
    """Uses every wording, as a real base model has met every turn of phrase before RING's training starts."""
    town = random.Random(f"known {rng.randrange(_KNOWN_TOWNS)}") if rng.random() < _KNOWN_SHARE else rng
    fact = rng.choice(world.town_facts(town.sample(world.PRETRAINING_NAMES, 1 + len(language.RELATIONS)), town))
    [split] = rng.choices(list(language.FORWARD), [len(wordings) for wordings in language.FORWARD.values()])
    query = world.ask(fact, rng.random() < 0.5, split, rng)
    block = markup.retrieval_block(fact.unit)
    match rng.choices(list(_KINDS), list(_KINDS.values()))[0]:
        case "reading":
            return _chat(reading_prompt(query.question, fact.unit), f"It is {query.answer}.")
        case "worked example":  # RING freezes embeddings and attention, so they must already suit its tags.
            return f"{START}{query.question}\n{markup.LEAD_IN}{block}{markup.answer_block(query.answer)}{END}"
        case "record":
            return f"{START}{block}{END}"
        case "closed book":
            return _chat(query.question, f"It is {query.answer}.")
        case _:
            return _chat(*language.general_exchange(rng))


def _chat(request: str, response: str) -> str:
    return f"{START}user\n{request}{END}\n{START}assistant\n{response}{END}"
