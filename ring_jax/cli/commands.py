"""Each command: calls its function, and prints the result. It imports only its own, so that `ask` starts sooner."""

import collections
import contextlib
import json as json_module
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from etils import epath
from huggingface_hub.utils import disable_progress_bars

from ring_jax import loading
from ring_jax.answering.records import Answer, checked_prompt
from ring_jax.cli import printing, sizing
from ring_jax.console import console, doing, never_silent, say
from ring_jax.corpus import readers
from ring_jax.errors import RingError, require
from ring_jax.files.storage import user_cache
from ring_jax.parallel import cluster, hosts
from ring_jax.ring import Ring
from ring_jax.settings.bindings import configure
from ring_jax.training.interrupts import Interrupted

T = TypeVar("T")

_LARGEST_BATCH, _SECONDS_A_BATCH, _SECONDS_BETWEEN_COUNTS = 256, 3.0, 7.0
_TURNS_KEPT = 16

if not console.is_terminal:
    disable_progress_bars()


def _demo(out: str, **gin: list[str]) -> None:
    from ring_jax.commands.demo import demo

    _result(printing.demo_text(demo(out, **gin), out))


def _result(text: object) -> None:
    """Every host computes a result, and one prints it."""
    if hosts.is_primary():
        print(text, flush=True)


def _train(**arguments: Any) -> None:
    from ring_jax.commands.eval import scorecard
    from ring_jax.commands.train import train

    ring = train(**arguments)
    _result(scorecard(ring) or f"{ring.folder.root} has finished {ring.stage.upper()}.")
    if ring.stage != "cpt":
        say(f"\nAsk it with: ring ask {shlex.quote(str(arguments['out']))}")


def _prime(**arguments: Any) -> None:
    from ring_jax.commands.prime import prime

    _result(printing.exam_text(prime(**arguments).exam))
    say(f"\nUse it with: ring train --primer {shlex.quote(arguments['out'])} ...")


def _upgrade(**arguments: Any) -> None:
    from ring_jax.commands.upgrade import upgrade

    upgrade(**arguments)


def _add(**arguments: Any) -> None:
    from ring_jax.commands.add import add

    _info(add(**arguments).folder.root, json=False)


def _update(json: bool, **arguments: Any) -> None:
    from ring_jax.commands.update import update

    shown = (lambda changes: json_module.dumps(vars(changes))) if json else printing.changes_text
    update(**arguments, report=lambda changes: _result(shown(changes)))


def _forget(run: str, names: list[str], **arguments: Any) -> None:
    from ring_jax.commands.forget import forget

    forget(run, *names, **arguments)
    _info(run, json=False)


def _share(run: str, out: str, **arguments: Any) -> None:
    from ring_jax.commands.share import share

    share(run, out, **arguments)
    print(f"Wrote {out}. Whoever has it can make it recite the documents. Upload it with:")
    print(f"  hf upload --private OWNER/NAME {shlex.quote(out)} . --delete '*'")
    print("A repository's history keeps earlier uploads. If you have forgotten something since, upload to a new one.")


def _serve(**arguments: Any) -> None:
    from ring_jax.commands.serve import serve

    serve(**arguments)


def _mcp(**arguments: Any) -> None:
    from ring_jax.commands.mcp import mcp

    mcp(**arguments)


def _export(**arguments: Any) -> None:
    from ring_jax.commands.export import export

    done, wrote = export(**arguments), f"Wrote {arguments['out']}. Its README.md shows how to run it."
    print(*filter(None, (wrote, done.recall, done.offer)), sep="\n\n")


def _prepare(gin_files: list[str], gin_params: list[str], **arguments: Any) -> None:
    from ring_jax.training import preparing

    print(preparing.prepare(**arguments, settings=configure(gin_files, gin_params)).summary())


def _ask(
    question: str | None,
    file: str | None,
    json: bool,
    history: bool | None,
    explain: bool,
    picture: str | None,
    **of_run: Any,
) -> None:
    require(not (history and file), "--history is for standard input. A --file's questions each stand alone.")
    require(not picture or question, "--picture draws one answer. Give its question on the command line.")
    require(not picture or picture.lower().endswith(".svg"), "--picture writes SVG. Give a name that ends in .svg.")
    require(not picture or epath.Path(picture).parent.is_dir(), f"--picture: there is no folder for {picture}.")
    from_file, ring = _questions_and_run(question, file, of_run)
    earlier = collections.deque[Answer](maxlen=_TURNS_KEPT * (not json if history is None else history))

    def show(answer: Answer, as_text: Callable[[Answer], object]) -> None:
        routing = ring.explain(answer) if explain or picture else None
        if json:
            _result(printing.answer_json(answer, routing))
        else:
            as_text(answer)
            if routing:
                _result(printing.routing_text(routing))
        if routing and picture and hosts.is_primary():
            epath.Path(picture).write_text(routing.svg())

    def answer_one(question: str) -> None:
        streamer = None if json or jax.process_count() > 1 else printing.Streamer()
        with contextlib.ExitStack() as waiting:
            waiting.enter_context(never_silent())
            waiting.enter_context(doing("searching. The first questions are slow, while their programs compile"))

            def watch(answer: Answer) -> None:
                if answer.evidence or answer.answer:  # From here on, a note would land in the middle of the text.
                    waiting.close()
                assert streamer
                streamer(answer)

            answer = ring.ask(question, history=earlier, watch=watch if streamer else None)
        earlier.append(answer)
        show(answer, streamer.finish if streamer else lambda answer: _result(printing.answer_text(answer)))

    if file:
        for answer in _in_batches(ring.ask_all, from_file):
            show(answer, lambda answer: _result(printing.exchange_text(answer)))
    else:
        _each_question(question, answer_one, json)


def _search(question: str | None, file: str | None, json: bool, top: int, **of_run: Any) -> None:
    from_file, ring = _questions_and_run(question, file, of_run)

    def search_one(question: str) -> None:
        found = ring.search(question, top)
        _result(printing.passages_json(question, found) if json else printing.passages_text(found))

    if file:
        for asked, found in zip(
            from_file, _in_batches(lambda some: ring.search_all(some, top), from_file), strict=True
        ):
            _result(printing.passages_json(asked, found) if json else printing.found_text(asked, found))
    else:
        _each_question(question, search_one, json)


def _questions_and_run(question: str | None, file: str | None, of_run: dict[str, Any]) -> tuple[list[str], Ring]:
    """A question that cannot be asked is refused before any other is answered."""
    require(question is None or file is None, "Give a question or --file, not both.")
    require(question is None or question.strip(), "The question is empty.")
    from_file = [row.question for row in readers.read_questions(file, _mapped(of_run))] if file else []
    with never_silent():
        ring = loading.load(**of_run)
    for asked in from_file:
        checked_prompt(ring.library.chat, asked)
    return from_file, ring


def _in_batches(work: Callable[[Sequence[str]], list[T]], questions: Sequence[str]) -> Iterator[T]:
    """A batch is as large as still takes only a few seconds, so that no result waits long to be printed."""
    done, size, last_count = 0, 1, time.monotonic()
    with never_silent(), doing("working", len(questions), "questions") as progress:
        while some := questions[done : done + size]:
            began = time.monotonic()
            results = work(some)
            seconds = max(hosts.exchange(time.monotonic() - began))  # Every host must take the same batches.
            yield from results
            progress.done = done = done + len(some)
            if not _SECONDS_A_BATCH / 2 < seconds < _SECONDS_A_BATCH:
                size = min(2 * size, _LARGEST_BATCH) if seconds < _SECONDS_A_BATCH else max(size // 2, 1)
            if done < len(questions) and time.monotonic() - last_count > _SECONDS_BETWEEN_COUNTS:
                last_count = time.monotonic()
                say(f"Still {progress}.")


def _each_question(question: str | None, handle: Callable[[str], None], json: bool) -> None:
    """The one that was given, or else those that are typed."""
    if question is not None:
        return handle(question)
    require(jax.process_count() == 1, "Several hosts cannot share a terminal. Give a question or --file.")
    for typed in _typed_questions():
        try:
            handle(typed)
            if not (json or sys.stdin.isatty()):  # No prompt will set the next answer apart.
                print()
        except RingError as error:
            if not sys.stdin.isatty():  # A script would otherwise pair later answers with the wrong questions.
                raise
            say(f"Error: {error}")


def _mapped(arguments: dict[str, Any]) -> dict[str, str] | None:
    return configure(arguments["gin_files"], arguments["gin_params"]).data.fields


def _typed_questions() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            console.print("\nQuestion (Ctrl-D to end): ", end="")
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _evaluate(json: bool, **arguments: Any) -> None:
    from ring_jax.commands.eval import eval_run

    report = eval_run(**arguments)
    _result(json_module.dumps(report.to_json()) if json else report)


def _compare(**arguments: Any) -> None:
    from ring_jax.commands.compare import compare

    results = compare(**arguments)
    print(results, flush=True)
    say(f"\nThe report is {os.path.join(arguments['out'], 'report.html')}")
    require(not results.failed, " ".join(f"{name} failed: {cause}" for name, cause in results.failed.items()))


def _info(run: epath.PathLike, json: bool) -> None:
    from ring_jax.commands.info import info

    described = info(run)
    _result(json_module.dumps(described) if json else printing.info_text(described))


def _bench(base: str, profile: str | None, json: bool, gin_files: list[str], gin_params: list[str]) -> None:
    from ring_jax.commands.bench import bench

    shown: list[str] = []

    def show(so_far: dict[str, Any]) -> None:
        for line in sizing.bench_lines(so_far)[len(shown) :]:
            (say if json else _result)(line)
            shown.append(line)

    measured = bench(base, configure(gin_files, gin_params), profile, show)
    if json:
        _result(json_module.dumps(measured))


def _plan(json: bool, gin_files: list[str], gin_params: list[str], **arguments: Any) -> None:
    from ring_jax.commands.plan import plan

    jax.config.update("jax_platforms", "cpu")  # Leaves this machine's own chips, if it has any, to other jobs.
    planned = plan(**arguments, settings=configure(gin_files, gin_params))
    print(json_module.dumps(planned) if json else sizing.plan_text(planned))


COMMANDS: dict[str, Callable[..., None]] = {
    "demo": _demo,
    "train": _train,
    "prime": _prime,
    "upgrade": _upgrade,
    "add": _add,
    "update": _update,
    "forget": _forget,
    "share": _share,
    "serve": _serve,
    "mcp": _mcp,
    "export": _export,
    "prepare": _prepare,
    "ask": _ask,
    "search": _search,
    "eval": _evaluate,
    "compare": _compare,
    "info": _info,
    "bench": _bench,
    "plan": _plan,
}


def keep_compiled_programs() -> None:
    """They are kept with the user and never in a run, since a run from elsewhere must not bring code."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", user_cache())
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def run(command: str, stopped_status: int = 0, **arguments: Any) -> None:
    if command != "plan":  # What it compiles cannot be loaded without the chips.
        keep_compiled_programs()
    with cluster.explaining_failures():
        try:
            COMMANDS[command](**arguments)
        except Interrupted:
            sys.exit(stopped_status)
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise RingError(
                "Out of memory. What had been saved is whole. Free some, or lower Hardware.device_tokens or "
                "Hardware.decode_batch, and repeat the command."
            ) from None
