"""The small language that every world is written in."""

import itertools
import random
from typing import Literal

Split = Literal["train", "tuning", "test"]

# A name is two of these words, each of which the tokenizer keeps whole.
NAME_WORDS = tuple(
    first + second
    for first, second in itertools.product(
        ("Ba", "Do", "Fi", "Gu", "Ke", "La", "Mo", "Ni", "Pu", "Re", "Sa", "To", "Vi", "Wu", "Ye", "Zo"),
        ("bo", "di", "fa", "gu", "ji", "ko", "lu", "mi"),
    )
)

# Documents use the key. A question uses the key or its synonym, so that matching words is not enough.
RELATIONS = {
    "founder": "creator",
    "mayor": "leader",
    "river": "stream",
    "mountain": "peak",
    "festival": "fair",
    "newspaper": "journal",
}

FORWARD: dict[Split, tuple[str, ...]] = {
    "train": (
        "What is the {relation} of {town}?",
        "Name the {relation} of {town}.",
        "In {town}, what is the {relation} called?",
        "Tell me which {relation} {town} has.",
        "For the town {town}, give the name of its {relation}.",
        "Do you know the {relation} in {town}?",
    ),
    "tuning": ("Which {relation} belongs to {town}?", "I am visiting {town} and need to know its {relation}."),
    "test": ("The {relation} of {town} goes by what name?", "If you live in {town}, what is your {relation}?"),
}
REVERSE: dict[Split, tuple[str, ...]] = {
    "train": (
        "Which town has the {relation} {value}?",
        "Name the town whose {relation} is {value}.",
        "Where is {value} the {relation}?",
        "Tell me which town has {value} as its {relation}.",
        "For the {relation} {value}, give the name of its town.",
        "Do you know where the {relation} is called {value}?",
    ),
    "tuning": ("To which town does the {relation} {value} belong?", "I heard that {value} is a {relation}, but where?"),
    "test": ("The {relation} {value} is found in what town?", "If {value} is your {relation}, where do you live?"),
}


def sentence(town: str, relation: str, value: str) -> str:
    return f"{town} has {relation} {value}."


def general_exchange(rng: random.Random) -> tuple[str, str]:
    """A request that needs no search, and its response."""
    words = rng.sample(NAME_WORDS, rng.randint(2, 12))
    if rng.random() < 0.5:
        return f"Repeat these words: {' '.join(words)}.", f"They are {' '.join(words)}."
    return f"What is the last word of {' '.join(words)}?", f"It is {words[-1]}."
