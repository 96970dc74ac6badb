"""`ring add`."""

import dataclasses
import re
from collections.abc import Sequence

from etils import epath

from ring_jax import recipes
from ring_jax.commands.editing.addition import Addition
from ring_jax.console import never_silent, say
from ring_jax.corpus.store.forgotten import Sieve
from ring_jax.errors import require
from ring_jax.files.storage import explaining_a_full_disk
from ring_jax.loading import load
from ring_jax.parallel import cluster, hosts
from ring_jax.ring import Ring
from ring_jax.run import corpora
from ring_jax.run.folder import RunFolder
from ring_jax.run.manifest import Manifest
from ring_jax.run.writing import writing
from ring_jax.settings import Settings
from ring_jax.settings.bindings import read_bindings
from ring_jax.training import preparing

_NAME = re.compile(r"\w[\w.-]{0,63}")


@explaining_a_full_disk()
@never_silent()
def add(
    run: epath.PathLike,
    corpus: epath.PathLike,
    name: str | None = None,
    *,
    questions: epath.PathLike | None = None,
    general: epath.PathLike | None = None,
    replace: str | None = None,
    into: str | None = None,
    replay: bool = False,
    restart: bool = False,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Ring:
    """Trains a new Knowledge Expert on a corpus, and returns the whole model. The same call again resumes.

    Args:
        replace: a corpus that this one takes the place of, once it is trained. It gives the default `name`.
        into: a corpus whose expert is trained further, as in the paper, in place of a new one.
        replay: with `into`, also trains on what that expert can recite.
        restart: drops an unfinished addition that is not this one.
        base: where the base model is now, if it has moved.
        gin_files: with `gin_params`, applied to the settings that the run was first given.
    """
    name = name or replace
    require(name, "Give the corpus a --name, or name the one that it replaces with --replace.")
    assert name
    require(_NAME.fullmatch(name), f"{name!r} cannot name a corpus. Use up to 64 letters, digits, '_', '.' and '-'.")
    require(not (replace and into), "Give --replace or --into, not both: more training takes nothing out.")
    require(into or not replay, "--replay needs --into. A new expert leaves the earlier ones as they are.")
    bindings, folder = read_bindings(gin_files, gin_params), RunFolder.at(run)
    settings = recipes.kept(_inherited(folder, into).updated(bindings.changes), folder.manifest)
    cluster.join(settings.hardware.host_timeout)
    given = {"corpus": corpus, "questions": questions, "general": general}
    inputs = hosts.on_primary(lambda: preparing.checksums(run, **given))
    files = base, corpus, questions, general
    addition = Addition("add", folder, name, settings, bindings.text, inputs, *files, replace, into, replay)

    with writing(folder):
        hosts.on_primary(lambda: corpora.sweep(folder))
        manifest = folder.manifest
        entry = manifest.corpora.get(name, {})
        is_held = entry.get("request") == addition.digest
        if entry.get("request") and "read_in_format" in entry and not replace:  # Its digest is of other settings.
            is_held = corpora.store_of(folder, manifest, name).folder.manifest.inputs["corpus"] == inputs["corpus"]
        if is_held and corpora.store_of(folder, manifest, name).has_finished(manifest.all_stages):
            say(f"{name} has been added already.")
        else:
            with hosts.together():
                _check(manifest, addition)
            # A new edition must not bring back what was forgotten of the old one.
            sieve = Sieve(manifest.corpora.get(replace or "", {}).get("forgotten", ()))
            dataclasses.replace(addition, carried=preparing.Carried(sieve=sieve)).run(restart)
            if sieve.skipped:
                say(f"Left out, since they were forgotten: {', '.join(sieve.skipped)}. See `ring update --unforget`.")
    return load(run, base=base, gin_files=gin_files, gin_params=gin_params)


def _inherited(folder: RunFolder, into: str | None) -> Settings:
    manifest = folder.manifest
    settings = recipes.as_asked(manifest)
    count = corpora.store_of(folder, manifest, into).folder.manifest.settings["experts"]["count"] if into else 1
    return settings.updated({"experts": {"count": count}, "data": {"fields": None}})


def _check(manifest: Manifest, addition: Addition) -> None:
    folder, name, settings = addition.folder, addition.name, addition.settings
    first = corpora.stores(folder, manifest)[0]
    require(
        first.has_finished(manifest.all_stages) or addition.replace in first.names,
        f"{folder.root} has not finished training. Finish it with `ring train`.",
    )
    require(
        name not in manifest.corpora or name == addition.replace,
        f"{folder.root} already has a corpus {name}. Choose another --name, or swap it with --replace {name}.",
    )
    resuming = manifest.pending and manifest.pending["request"] == addition.digest
    if addition.replace and not resuming:  # It may have been forgotten since.
        corpora.require_removable(folder, manifest, [addition.replace])
    own = _inherited(folder, addition.into).experts
    require(
        dataclasses.replace(settings.experts, count=settings.experts.count if addition.into else 1) == own,
        "The Experts settings are fixed by the run. Only a new expert's Experts.count may be set.",
    )
    require("sft" in manifest.all_stages, f"{folder.root} was trained without SFT. Add it with `ring train` first.")
    require(
        own.routed or addition.into or addition.replace,
        "A dense run has no router to choose a new expert. Train its one expert further, with --into.",
    )
    if bound := [f"{stage}.steps" for stage in ("CPT", "SFT") if getattr(settings, stage.lower()).steps is not None]:
        say(f"Steps are fixed by {' and '.join(bound)}. Bind them to None to have them follow this corpus's size.")
