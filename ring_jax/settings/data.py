"""How a corpus is cut and split, and which models are asked about it."""

import dataclasses
import re
import urllib.parse
from typing import Literal

from ring_jax.errors import RingError, require

MAX_UNIT_TOKENS = 256
MAX_UNIT_CHARACTERS = 1024
MAPPABLE = ("text", "id", "title", "url", "question", "answers", "document", "reference", "prompt", "input", "response")


@dataclasses.dataclass(frozen=True)
class DataSettings:
    sentences_per_unit: int = 3
    max_unit_length: int | None = None  # None is MAX_UNIT_TOKENS with a tokenizer and MAX_UNIT_CHARACTERS without.
    validation_fraction: float = 0.1
    max_validation: int = 512
    split: Literal["question", "document"] = "question"
    held_out_documents: float = 0.0  # The paper's protocol: this share gets no question or probe in SFT and RL.
    seed: int = 0
    fields: dict[str, str] | None = None  # The user's own names for fields, such as {"text": "body_html"}.

    def __post_init__(self) -> None:
        for name in self.fields or ():
            require(name in MAPPABLE, f"There is no field {name!r} to map. There are: {', '.join(MAPPABLE)}.")
        least = {"sentences_per_unit": 1, "max_validation": 0, "seed": 0}
        if self.max_unit_length is not None:
            least["max_unit_length"] = 1
        for name, bound in least.items():
            value = getattr(self, name)
            valid = isinstance(value, int) and value >= bound
            require(valid, f"{name} must be a whole number of at least {bound}, not {value!r}.")
        for name in ("validation_fraction", "held_out_documents"):
            value = getattr(self, name)
            valid = isinstance(value, int | float) and 0 <= value < 1
            require(valid, f"{name} must be at least 0 and less than 1, not {value!r}.")
        require(self.split in ("question", "document"), f"split must be 'question' or 'document', not {self.split!r}.")


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """Where a chat model is served and how to call it. It is stored in the run, so it holds no secret."""

    url: str  # The API's root, which usually ends in /v1.
    model: str
    key_variable: str = "OPENAI_API_KEY"  # The environment variable that holds the key. If unset, none is sent.
    concurrency: int = 8
    retries: int = 4
    timeout: float = 120.0  # Seconds of silence after which an attempt fails.
    temperature: float | None = 0.0  # None leaves it to the server: some reasoning models refuse any value.
    max_tokens: int | None = 512  # Likewise.

    def __post_init__(self) -> None:
        # No message repeats the value, which may be a key put in the wrong place.
        _check_url(self.url)
        require(isinstance(self.model, str) and self.model.strip(), "Endpoint.model must name a model on the server.")
        require(
            isinstance(self.key_variable, str) and re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.key_variable),
            "Endpoint.key_variable must be the name of an environment variable, in capitals, and not the key itself.",
        )
        require(_is_count(self.concurrency, 1), "Endpoint.concurrency must be a whole number, 1 or more.")
        require(_is_count(self.retries, 0), "Endpoint.retries must be a whole number, 0 or more.")
        require(isinstance(self.timeout, int | float) and self.timeout > 0, "Endpoint.timeout must be above 0 seconds.")
        require(
            self.temperature is None or (isinstance(self.temperature, int | float) and self.temperature >= 0),
            "Endpoint.temperature must be 0 or more, or None.",
        )
        require(
            self.max_tokens is None or _is_count(self.max_tokens, 1),
            "Endpoint.max_tokens must be a whole number, 1 or more, or None.",
        )


def _check_url(url: str) -> None:
    malformed = "Endpoint.url must be the root of an OpenAI-compatible API, such as http://127.0.0.1:8000/v1."
    try:
        parts = urllib.parse.urlsplit(str(url))
        require(parts.scheme in ("http", "https") and parts.hostname and parts.port != 0, malformed)
    except ValueError:
        raise RingError(malformed) from None
    require(
        not ("@" in parts.netloc or parts.query or parts.fragment),
        "Endpoint.url is stored in the run, so it may hold no credentials and no query. "
        "Put the key in the environment variable that Endpoint.key_variable names.",
    )


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and value >= least


@dataclasses.dataclass(frozen=True)
class Teacher:
    """Who writes questions for the units that have none. Rule-made probes cover whatever a teacher leaves."""

    kind: Literal["probes", "base", "endpoint"] = "probes"
    questions_per_unit: int = 3
    endpoint: Endpoint | None = None

    def __post_init__(self) -> None:
        require(
            (self.kind == "endpoint") == (self.endpoint is not None),
            "Teacher.kind = 'endpoint' and the bindings teacher/Endpoint.url and .model go together. Set all or none.",
        )
