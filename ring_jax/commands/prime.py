"""`ring prime`."""

import json
import os
from collections.abc import Sequence
from typing import TypeAlias

from etils import epath

from ring_jax import recipes
from ring_jax.console import never_silent
from ring_jax.data.chat import Chat
from ring_jax.errors import require
from ring_jax.evaluation.judges import match_judge, model_judge
from ring_jax.files.new_folder import is_empty
from ring_jax.files.storage import explaining_a_full_disk, write_atomically
from ring_jax.model.base import Base
from ring_jax.model.startup import start
from ring_jax.model.weights import load_decoder
from ring_jax.parallel import cluster, hosts
from ring_jax.parallel.room import require_room
from ring_jax.priming.courses import Subject
from ring_jax.priming.making import Primers
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import differences, stages_named
from ring_jax.run.primer import Primer
from ring_jax.run.writing import writing
from ring_jax.settings.bindings import configure
from ring_jax.training.keys import embedder_for
from ring_jax.training.preparing import checksums

Paths: TypeAlias = epath.PathLike | Sequence[epath.PathLike]


@explaining_a_full_disk()
@never_silent()
def prime(
    base: epath.PathLike,
    out: epath.PathLike,
    *,
    corpus: Paths = (),
    questions: Paths = (),
    primer: epath.PathLike | None = None,
    stages: Sequence[str] | str | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Primer:
    """Teaches a base model to search and to answer, for `train(primer=out)`. The same call again resumes.

    Args:
        corpus: with `questions`, one or more sets of lessons, beside the bundled ones.
        primer: one to go on from.
        stages: "sft" stops before RL, which a later call can add.
    """
    corpora, asked = ([one] if isinstance(one, str | os.PathLike) else [*one] for one in (corpus, questions))
    require(len(corpora) == len(asked), "Give one --questions for each --corpus, in the same order.")
    wanted = [name for name in stages_named(stages) if name != "cpt"]
    require("sft" in wanted, "A primer's --stages are sft, or sft,rl.")
    settings, folder = recipes.resolved(configure(gin_files, gin_params)), RunFolder.at(out)
    require(corpora or settings.reading.passages != 0, "There are no lessons. Give --corpus and --questions.")
    cluster.join(settings.hardware.host_timeout)
    with hosts.together():
        record = folder.root / "priming.json"
        require(record.exists() or is_empty(folder.root), f"{out} already holds something else. Choose a new --out.")
        require_room(settings, Base.find(base, weights=False).architecture, training=False)
        found = Base.find(base)
        chat, first = Chat(found), Primer.load(primer).require_for(found) if primer else None
        inputs = {
            f"set {n}": checksums(out, corpus=a, questions=b)
            for n, (a, b) in enumerate(zip(corpora, asked, strict=True), 1)
        }
        experiment = settings.experiment() | inputs | {"base": found.checksum, "from": first and first.digest}
        changed = differences(json.loads(record.read_text()), experiment) if record.exists() else []
        require(
            not changed,
            "\n  ".join([f"{out} holds another primer. Repeat its command, or choose a new --out.", *changed]),
        )
        subjects = [Subject.read(*pair, settings.data, chat) for pair in zip(corpora, asked, strict=True)]
        if settings.reading.passages != 0:
            subjects.append(Subject.bundled(settings.reading.passages, chat))
        judge = model_judge(settings, folder.logs / "judge") or match_judge
    hosts.on_primary(lambda: folder.root.mkdir(parents=True, exist_ok=True))
    hosts.on_primary(lambda: write_atomically(record, json.dumps(experiment)))
    with writing(folder):
        model = load_decoder(found, settings.experts, start(settings, found.architecture).execution)
        primers = Primers(found, model, chat, settings)
        made = primers.trained(subjects, folder.root, first, wanted, judge)
        if embedder := embedder_for(settings.addressing, subjects[0].taught.units):
            made = primers.searching(subjects, embedder, made, folder.root / "search")
        hosts.on_primary(lambda: made.save(folder.root))
    return made
