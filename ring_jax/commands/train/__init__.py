"""`ring train`."""

from collections.abc import Sequence

from etils import epath

from ring_jax.commands.train.experiment import Experiment, Parent
from ring_jax.commands.train.job import Job
from ring_jax.console import never_silent, say
from ring_jax.errors import require
from ring_jax.files.storage import explaining_a_full_disk
from ring_jax.loading import load
from ring_jax.parallel import cluster, hosts
from ring_jax.ring import Ring
from ring_jax.settings import Settings
from ring_jax.settings.bindings import read_bindings
from ring_jax.training import preparing


@explaining_a_full_disk()
@never_silent()
def train(
    corpus: epath.PathLike | None = None,
    base: epath.PathLike | None = None,
    out: epath.PathLike | None = None,
    *,
    questions: epath.PathLike | None = None,
    general: epath.PathLike | None = None,
    data: epath.PathLike | None = None,
    primer: epath.PathLike | None = None,
    stages: Sequence[str] | str | None = None,
    start_from: str | None = None,
    settings: Settings | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Ring:
    """Prepares the data, runs CPT, SFT and RL, and returns the model. The same call again resumes.

    Args:
        corpus: the documents.
        base: a Hugging Face name or a folder.
        out: the run folder.
        questions: training questions. Without them, the default recipe answers as its primer does.
        general: requests that need no search. A bundled set stands in if there are none.
        data: a folder that `ring prepare` made, in place of `corpus` and `questions`.
        primer: a folder that `ring prime` made, in place of the usual primer for the base model.
        stages: which of "cpt", "sft" and "rl" to run.
        start_from: "RUN:STAGE", a finished stage to branch from.
        settings: what `gin_files` and then `gin_params` are applied to. A branch starts from its parent's.
    """
    require(out, "Give the run's folder as `out`.")
    bindings = read_bindings(gin_files, gin_params)
    cluster.join(
        (settings or Settings()).updated({"hardware": bindings.changes.get("hardware", {})}).hardware.host_timeout
    )
    with hosts.together():
        parent = Parent.parse(start_from) if start_from else None
        settings = (settings or (parent.settings if parent else Settings())).updated(bindings.changes)
        requests = preparing.read_general(general, settings.data.fields)
        experiment = Experiment.check(
            out=str(out),
            settings=settings,
            base=base,
            corpus=corpus,
            questions=questions,
            general=general,
            data=data,
            stages=stages,
            parent=parent,
            primer=primer,
        )
    if experiment.folder.manifest_file.exists() and not experiment.folder.holds_first_experts:
        done = experiment.folder.manifest.all_stages
        require(
            set(experiment.stages) <= set(done), f"{out} has been revised, and takes no more stages. Train a new run."
        )
        say(f"Already finished: {', '.join(done).upper()}.")
        return load(str(out), base=base, gin_files=gin_files, gin_params=gin_params)
    ring = Job.start(experiment, requests, bindings.text).run()
    if len(ring.manifest.corpora) == 1 and not ring.manifest.revisions:
        return ring
    del ring  # It has the first corpus alone, as that was at first.
    return load(str(out), base=base, gin_files=gin_files, gin_params=gin_params)
