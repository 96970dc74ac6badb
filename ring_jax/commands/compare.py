"""`ring compare`."""

import dataclasses
import importlib.util
import json
import pathlib
import time
import traceback
from collections.abc import Callable, Sequence

from etils import epath

from ring_jax import loading
from ring_jax.comparison.methods import METHODS, methods_named
from ring_jax.comparison.page import page
from ring_jax.comparison.results import Results, Scored, scored
from ring_jax.comparison.rivals import Rivals, digest
from ring_jax.comparison.setup import Request, rivals_of
from ring_jax.comparison.trials import Trial, Trials
from ring_jax.console import say, warn
from ring_jax.errors import RingError, require
from ring_jax.evaluation.judges import model_judge
from ring_jax.files.storage import explaining_a_full_disk, write_atomically
from ring_jax.parallel.devices import place
from ring_jax.ring import Ring
from ring_jax.run import corpora
from ring_jax.run.folder import record


@explaining_a_full_disk()
def compare(
    run: epath.PathLike,
    corpus: epath.PathLike,
    questions: epath.PathLike,
    out: epath.PathLike,
    *,
    train_questions: epath.PathLike | None = None,
    methods: Sequence[str] | str | None = None,
    base: epath.PathLike | None = None,
    gin_files: Sequence[epath.PathLike] = (),
    gin_params: Sequence[str] = (),
) -> Results:
    """Measures the run and its rivals, and writes `report.html`, `results.json` and `answers.jsonl` to `out`.

    A method that has finished with the same inputs and settings is not run again. One that fails is named in the
    result's `failed`, and the others go on.

    Args:
        methods: names, "all", or "default" for those that need no training and are not slow.
    """
    require(importlib.util.find_spec("matplotlib"), "Comparing needs an extra: pip install 'ring-jax[compare]'")

    began = time.perf_counter()
    methods_named(methods)  # A wrong name is refused before the run is loaded.
    request = Request.read(out, corpus, questions, train_questions, gin_files, gin_params)
    ring = loading.opened(run, None, base, request.changes)
    names = methods_named(methods, reader=ring.recipe.HAS_PRIMER)
    wanted = any(METHODS[name].takes_questions(request.comparison) for name in names)
    if wanted and ring.folder.manifest.inputs.get("questions") and not train_questions:
        warn("The run was trained with questions. Give them to the rivals that train too, as --train-questions.")
    if train_questions and not wanted:
        warn("None of these methods uses --train-questions. Only full, lora and joint training (Marginal.steps) do.")
    with request.writing():
        return _compared(ring, rivals_of(ring, request, base), names, request, began)


def _compared(ring: Ring, rivals: Rivals, names: Sequence[str], request: Request, began: float) -> Results:
    judge, trials = model_judge(ring.settings, epath.Path(rivals.store / "judge")), Trials(rivals)
    hardware = str(place(ring.settings.hardware, ring.settings.experts))
    about = {
        "run": ring.folder.root.name,
        "base": ring.folder.manifest.base["name"],
        "units": len(rivals.streams.data.units),
        "hardware": hardware,
        "settings": dataclasses.asdict(request.comparison) | {"search": dataclasses.asdict(ring.settings.search)},
    }
    finished: dict[str, Scored] = {}
    failed: dict[str, str] = {}
    results, earlier = Results(request.gold, finished, failed, about), 0.0
    common = request.gold, ring.settings.search, request.comparison.measures, hardware
    for number, name in enumerate(names, 1):
        say(f"{name} ({number} of {len(names)})")
        try:
            key = digest(common, rivals.inputs_of(name), METHODS[name].uses_run and _weights(ring))
            was_kept = (file := rivals.store / f"{name}-{key}.json").exists()
            trial = _kept(file, lambda: trials(rivals[name]))  # noqa: B023
            earlier += was_kept * trial.seconds
            finished[name] = scored(trial, request.gold, ring.library.catalog, judge)
        except Exception as error:
            if not isinstance(error, RingError):
                say(traceback.format_exc())
            failed[name] = str(error) or repr(error)
            warn(f"{name} failed: {failed[name]}")
        results = dataclasses.replace(results, seconds=earlier + time.perf_counter() - began)
        _write(results, request.out)
    return results


def _weights(ring: Ring) -> object:
    """Changes whenever the run does."""
    manifest = ring.folder.manifest
    newest = [store.folder.latest(ring.stage) for store in corpora.stores(ring.folder, manifest)]
    return str(ring.folder.root), manifest.corpora, [checkpoint and record(checkpoint) for checkpoint in newest]


def _kept(file: pathlib.Path, run: Callable[[], Trial]) -> Trial:
    if not file.exists():
        began, trial = time.perf_counter(), run()
        trial = dataclasses.replace(trial, seconds=time.perf_counter() - began)
        write_atomically(epath.Path(file), json.dumps(dataclasses.asdict(trial)))
    return Trial.from_json(json.loads(file.read_text()))


def _write(results: Results, out: pathlib.Path) -> None:
    files = {
        "results.json": json.dumps(results.to_json(), indent=2) + "\n",
        "answers.jsonl": "".join(json.dumps(row) + "\n" for row in results.answers()),
        "report.html": page(results).encode("ascii", "xmlcharrefreplace").decode(),
    }
    for name, text in files.items():
        write_atomically(epath.Path(out / name), text)
