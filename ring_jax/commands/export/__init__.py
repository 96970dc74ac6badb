"""`ring export`: a folder that transformers and vLLM load, and that llama.cpp converts."""

import dataclasses
import shlex
from collections.abc import Sequence

import jax
from etils import epath

from ring_jax import loading
from ring_jax.answering.records import checked_prompt
from ring_jax.commands import card
from ring_jax.commands.editing import erasing
from ring_jax.commands.export import single_pass_run
from ring_jax.commands.export.recall import Recall, measure, probes
from ring_jax.commands.train import forecast
from ring_jax.console import doing, never_silent, say, warn
from ring_jax.corpus.readers import read_gold
from ring_jax.corpus.text import markup
from ring_jax.data.export import write_chat
from ring_jax.errors import require
from ring_jax.files.new_folder import new_folder, require_empty, require_writable
from ring_jax.files.storage import absolute, explaining_a_full_disk
from ring_jax.model.export import write_checkpoint
from ring_jax.model.stock import remarks, stock_mixture
from ring_jax.ring import Ring
from ring_jax.run import corpora
from ring_jax.run.base_model import stored_base
from ring_jax.settings import Settings
from ring_jax.settings.bindings import read_bindings

_PROBES = 64
_DENSE = "ablations/dense.gin"
_CARD = """\
{opening}
## What it recalls

{recall}

## Running it

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), AutoModelForCausalLM.from_pretrained(FOLDER)
chat = [{{"role": "user", "content": QUESTION}}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(model.generate(**prompt)[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
```

```sh
vllm serve FOLDER
python llama.cpp/convert_hf_to_gguf.py FOLDER --outfile model.gguf && llama-server -m model.gguf
```

Ask single questions, at temperature 0, with no system prompt of your own. A response that searches reads:

```
{lead_in} <retrieval> {{"title": ..., "content": ...}} </retrieval> <answer> ... </answer>
```

## Limits

{remarks}\
- Nothing here checks the recalled passage, which may be invented. Verifying it, choosing among several and declining
  need `ring ask` and the run.
- Anyone with these weights can make the model recite the documents.
- The base model's licence applies to it, and so do the documents'.
"""
_UNTAUGHT = (
    "This run was not taught the single pass, which is all that another server can run. So THE EXPORT RECALLS NOTHING, "
    "and answers as its base model does."
)
_RECALL_MEANS = "Evidence recall is how often a passage comes out word for word and holds the answer."


@dataclasses.dataclass(frozen=True)
class Offer:
    """A command that would give a better export."""

    command: str
    seconds: float
    """An estimate, for the devices at hand."""

    def __str__(self) -> str:
        return (
            f"To teach a new model the single pass, in about {forecast.in_words(self.seconds)} here, and export that:\n"
            f"  {self.command}"
        )


@dataclasses.dataclass(frozen=True)
class Exported:
    recall: Recall | None
    """None if it was given no time."""
    offer: Offer | None
    """None if the model was already trained for export."""


@explaining_a_full_disk()
@never_silent()
def export(
    run: epath.PathLike,
    out: epath.PathLike,
    *,
    name: str | None = None,
    stage: str | None = None,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
    questions: epath.PathLike | None = None,
    seconds: float = 120,
    teach: epath.PathLike | None = None,
) -> Exported:
    """Writes the model to the new folder `out`, in `Hardware.dtype`, and measures what it recalls.

    Args:
        name: takes only that corpus's experts, and their own router.
        questions: to measure on, in place of probes.
        seconds: about how long to measure for. 0 does not measure.
        teach: a folder for a new run, which is taught the single pass on this one's documents and is exported in its
            place. The gin settings are then the new run's. The same call again resumes.

    The other arguments are `load`'s.
    """
    require_empty(out)
    for path in (out, teach) if teach else ():
        require_writable(path)
    require(seconds >= 0, "--seconds must be a number from 0 up.")
    require(not (teach and stage), "--teach trains a new model from the start, so it takes no --stage.")
    require(
        not teach or (_apart(teach, run) and _apart(teach, out)),
        "--teach needs a folder of its own, apart from RUN and DIR.",
    )
    bindings = read_bindings(([single_pass_run.RECIPE] if teach else []) + [*gin_files], gin_params)
    asked = Settings.from_dict(bindings.changes)
    gold = read_gold(questions, asked.data.fields) if questions else None

    def opened() -> Ring:
        # The new run's search settings would change the search that it is measured against.
        changes = {key: one for key, one in bindings.changes.items() if not teach or key == "hardware"}
        return _narrowed(loading.opened(run, stage, base, changes), name)

    def command(*recipes: str) -> str:
        kept = [line for line in bindings.text.splitlines() if line.startswith(("Hardware.", "DataSettings.fields"))]
        flags = {"name": [name], "base": [base], "questions": [questions], "gin_file": recipes, "gin_param": kept}
        return _teaching_command(run, out, flags)

    source = ring = opened()
    require(jax.process_count() == 1, "Export on one host. It needs no accelerator: set JAX_PLATFORMS=cpu.")
    for one in gold or ():  # Now, and not after the teaching.
        checked_prompt(source.library.chat, one.question)
    found = stored_base(source.folder, base)
    require(
        stock_mixture(found.architecture) or not (asked if teach else source.settings).experts.routed,
        f"No stock mixture-of-experts class has the layers of this {found.family.name} model, so its experts cannot be "
        "exported. `ring serve` gives the run OpenAI's API, and `ring share` packs it for others. Or train a model "
        "with no router, which keeps the base's class but changes its response to every request:\n"
        f"  {command(_DENSE)}",
    )
    if teach:
        lesson = single_pass_run.Teaching.of(source, found, teach, bindings)
        del source, ring
        ring = lesson.run()
        source = opened()
    elif stage != loading.BASE_STAGE and _withholds(source):
        del source, ring
        erasing.before_copying(run, base, bindings, name)
        source = ring = opened()
        require(not _withholds(source), f"{run} has just been changed by another command. Try again.")
    flaws = _flaws(ring)
    for flaw in flaws + remarks(found.architecture, ring.settings.experts):
        warn(flaw)

    with new_folder(out, last="config.json") as folder:
        memory = ring.library
        longest = memory.shape.longest_response(ring.settings.search.max_answer_tokens)
        with doing("writing the weights"):
            write_checkpoint(memory.model, found.json("config.json"), folder)
        write_chat(found, memory.chat.stop_ids, longest, folder)
        sample = single_pass_run.some_units(source, _PROBES) if flaws or (seconds and not gold) else []
        gold = gold or probes(sample, _PROBES, source.settings.seed)
        measured = None
        if seconds and gold:
            say(f"Measuring what it recalls, on a few questions and then on as many as fit in {seconds:g} s.")
            measured = measure(ring, source, gold, seconds, synthetic=not questions)
        (folder / "README.md").write_text(_card(source, ring, measured), encoding="utf-8")
    if teach or not (flaws and sample):
        return Exported(measured, None)
    return Exported(measured, Offer(command(), single_pass_run.seconds_to_teach(source, found, sample)))


def _apart(one: epath.PathLike, other: epath.PathLike) -> bool:
    first, second = absolute(one), absolute(other)
    return first not in (second, *second.parents) and second not in first.parents


def _narrowed(ring: Ring, name: str | None) -> Ring:
    if not name:
        return ring
    store = corpora.store_of(ring.folder, ring.manifest, name)
    if len(ring.memories) == 1:
        return ring
    own = ring.memories[corpora.stores(ring.folder, ring.manifest).index(store)]
    return dataclasses.replace(ring, memories=(own,), expert_names=(", ".join(store.names),) * own.model.experts.count)


def _withholds(ring: Ring) -> bool:
    return any(store in corpora.withholding(ring.folder, ring.manifest) for store in single_pass_run.stores_of(ring))


def _flaws(ring: Ring) -> list[str]:
    """Those that teaching a new model would mend."""
    taught, sft = ring.recipe.HAS_SINGLE_PASS, ring.settings.sft
    cautious = ring.settings.experts.routed and (sft.basic_questions or sft.router_margin or sft.decision_margin)
    flaws = {
        _UNTAUGHT: not taught,
        "Behind one router, the experts of several corpora recall less well. --name exports one alone.": (
            taught and len(ring.memories) > 1
        ),
        "These routers were taught to favour the base model, and only `ring ask` can hold them to a passage.": (
            taught and cautious
        ),
    }
    return [flaw for flaw, present in flaws.items() if present]


def _teaching_command(run: epath.PathLike, out: epath.PathLike, flags: dict[str, Sequence]) -> str:
    stem = epath.Path(out) if epath.Path(out).name not in ("", "..") else absolute(out)
    new_run = f"{stem}-run" if _apart(f"{stem}-run", run) else f"{absolute(run)}-single"
    words = [str(run), f"{stem}-taught", "--teach", new_run]
    words += [word for flag, values in flags.items() for value in values if value for word in (f"--{flag}", str(value))]
    return shlex.join(["ring", "export", *words])


def _card(source: Ring, ring: Ring, recall: Recall | None) -> str:
    names = [name for store in single_pass_run.stores_of(source) for name in store.names]
    measured = f"{recall}\n\n{_RECALL_MEANS}" if recall else "That was not measured."
    return _CARD.format(
        opening=card.opening(source.manifest, names, "transformers"),
        recall=("" if ring.recipe.HAS_SINGLE_PASS else f"**{_UNTAUGHT}**\n\n") + measured,
        lead_in=markup.LEAD_IN,
        remarks="".join(f"- {remark}\n" for remark in remarks(ring.library.base.arch, ring.settings.experts)),
    )
