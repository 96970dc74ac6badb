"""The command line. It imports no JAX, so that `--help` and a mistyped flag are quick."""

import argparse
import ast
import importlib.metadata
from collections.abc import Sequence
from typing import NoReturn

from ring_jax.bundled import DEMO_BASE
from ring_jax.comparison.methods import METHODS
from ring_jax.errors import RingError, require
from ring_jax.server.limits import Limits


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RingError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ring", description="Documents in, a model that answers with no retriever out.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("ring-jax"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, gin: bool = True, json: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if gin:
            group = sub.add_argument_group(
                "settings", "Each can be repeated. --gin.NAME=VALUE is short for --gin_param."
            )
            group.add_argument(
                "--gin_file",
                dest="gin_files",
                action="append",
                default=[],
                metavar="FILE",
                help="such as runs/paper.gin",
            )
            group.add_argument(
                "--gin_param",
                dest="gin_params",
                action="append",
                default=[],
                metavar="BINDING",
                help="such as 'CPT.epochs = 8'",
            )
        if json:
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    def of_run(sub: argparse.ArgumentParser, *, answering: bool = True) -> None:
        sub.add_argument("run", metavar="RUN", help="a folder, or a Hugging Face repository")
        sub.add_argument("--stage", metavar="NAME", help="base, cpt, sft or rl (default: the latest)")
        sub.add_argument("--base", metavar="MODEL", help="where the base model is, if it has moved")
        if not answering:
            return
        sub.add_argument(
            "--decline",
            dest="gin_params",
            action="append_const",
            const="Search.decline = True",
            help="answer from the documents or not at all (the default)",
        )
        sub.add_argument(
            "--no-decline",
            dest="gin_params",
            action="append_const",
            const="Search.decline = False",
            help="let the base model reply to a request that matches no document; the reply says so",
        )
        sub.add_argument(
            "--always-search",
            dest="gin_params",
            action="append_const",
            const="Search.threshold = 0",
            help="answer from the best passage, even if the model doubts that it answers",
        )
        sub.add_argument(
            "--single-pass",
            dest="gin_params",
            action="append_const",
            const="Search.single_pass = True",
            help="recall and answer in one response, as the paper does",
        )

    demo = command("demo", "Train on a bundled corpus, and show answers before and after.")
    demo.add_argument("--out", default="runs/demo", metavar="RUN", help="default: runs/demo")

    train = command("train", "Prepare the data, then run CPT, SFT and RL. The same command again resumes.")
    train.add_argument("--corpus", metavar="PATH", help="the documents: a file or a folder")
    train.add_argument("--base", metavar="MODEL", help="a Hugging Face name or a folder")
    train.add_argument("--out", required=True, metavar="RUN", help="the run's folder")
    train.add_argument("--data", metavar="DIR", help="what `ring prepare` made, in place of --corpus")
    train.add_argument("--stages", metavar="LIST", help="some of cpt,sft,rl")
    train.add_argument(
        "--from", dest="start_from", metavar="RUN:STAGE", help="branch from another run's finished stage"
    )

    train.add_argument("--primer", metavar="DIR", help="what `ring prime` made (default: a shipped or a cached one)")

    prime = command("prime", "Teach a base model to search and to answer, for any corpus. The same command resumes.")
    prime.add_argument("--base", required=True, metavar="MODEL", help="a Hugging Face name or a folder")
    prime.add_argument("--out", required=True, metavar="DIR", help="the primer's folder")
    for name, text in (
        ("corpus", "the documents of a set of lessons"),
        ("questions", "the questions on that --corpus"),
    ):
        prime.add_argument(f"--{name}", action="append", default=[], metavar="PATH", help=f"{text}; can be repeated")
    prime.add_argument("--primer", metavar="DIR", help="another primer to go on from")
    prime.add_argument("--stages", metavar="LIST", help="sft, or sft,rl (the default)")

    add = command("add", "Train a new Knowledge Expert on another corpus. The same command again resumes.")
    add.add_argument("run", metavar="RUN")
    add.add_argument("--corpus", required=True, metavar="PATH")
    add.add_argument("--name", metavar="NAME", help="what to call the corpus")
    add.add_argument("--replace", metavar="NAME", help="the corpus that this is a new edition of")
    add.add_argument("--into", metavar="NAME", help="train that corpus's expert further, as the paper does")
    add.add_argument("--replay", action="store_true", help="with --into, also train on what that expert recites")
    add.add_argument("--restart", action="store_true", help="drop another, unfinished addition")
    for sub in (train, add):
        sub.add_argument("--questions", metavar="PATH", help="training questions (default: rule-made probes alone)")
        sub.add_argument("--general", metavar="PATH", help="requests that need no search (default: a bundled set)")

    update = command("update", "Learn a corpus's new and changed documents, and drop those that are gone.", json=True)
    update.add_argument("run", metavar="RUN")
    update.add_argument(
        "--corpus", required=True, metavar="PATH", help="all of the corpus's documents, as they are now"
    )
    update.add_argument("--name", metavar="NAME", help="which corpus (default: main, or the only one)")
    update.add_argument("--dry-run", action="store_true", help="only say what differs")
    update.add_argument("--allow-drop", action="store_true", help="go on even if most of the documents are gone")
    update.add_argument(
        "--unforget",
        action="append",
        default=[],
        metavar="ID",
        help="learn a forgotten document again; can be repeated",
    )

    forget = command("forget", "Remove a corpus, or single documents, from a run.")
    forget.add_argument("run", metavar="RUN")
    forget.add_argument("names", nargs="*", metavar="NAME", help="`ring info` lists them")
    forget.add_argument("--unfinished", action="store_true", help="drop the addition that is under way")
    forget.add_argument(
        "--document",
        dest="documents",
        action="append",
        default=[],
        metavar="ID",
        help="a document, as an answer's source names it; can be repeated",
    )
    update.add_argument("--erase", action="store_true", help="also train again the experts that hold old text")
    forget.add_argument(
        "--erase",
        action=argparse.BooleanOptionalAction,
        help="train again the experts that hold removed text (default: yes, with --document)",
    )

    share = command("share", "Copy a run without its corpus's text and its optimiser state, to upload.")
    share.add_argument("run", metavar="RUN")
    share.add_argument("out", metavar="DIR", help="a new folder")
    share.set_defaults(stopped_status=143)
    upgrade = command("upgrade", "Give a run of format 3 its keys, so that it finds by meaning. No expert is trained.")
    upgrade.add_argument("run", metavar="RUN")
    for sub in (add, update, forget, share, upgrade):
        sub.add_argument("--base", metavar="MODEL", help="where the base model is, if it has moved")
    for sub in (train, prime, add, update, forget, upgrade):
        sub.add_argument(
            "--stopped-status", type=int, default=0, metavar="N", help="the exit status after SIGTERM (default: 0)"
        )

    serve = command("serve", "Serve OpenAI's APIs, search, and a page to chat on.")
    of_run(serve)
    serve.add_argument("--host", default="127.0.0.1", help="any other than the default needs a key or --allow-anyone")
    serve.add_argument("--port", type=int, default=8000, help="default: 8000")
    serve.add_argument("--api-key", metavar="KEY", help="default: $RING_API_KEY, which other users cannot see")
    serve.add_argument("--allow-anyone", action="store_true", help="serve other machines with no key")
    serve.add_argument(
        "--allow-origin",
        dest="allow_origins",
        action="append",
        default=[],
        metavar="URL",
        help="a web site whose pages may call it from a browser (repeatable)",
    )
    serve.add_argument("--bare", action="store_true", help="reply with the answer alone, without passage and source")
    for name, default, text in (
        ("slots", Limits.slots, "requests that are worked on at once"),
        ("queue", Limits.queue, "requests that may wait"),
        ("context", Limits.context, "tokens for a prompt and its response"),
    ):
        serve.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{text} (default: {default})")

    of_run(command("mcp", "Offer search and ask to a coding agent, as MCP tools on standard input and output."))

    export = command("export", "Write a folder for transformers, vLLM or llama.cpp, and measure what it recalls.")
    of_run(export, answering=False)
    export.add_argument("out", metavar="DIR", help="a new folder")
    export.add_argument("--name", metavar="NAME", help="export only this corpus's experts")
    export.add_argument("--teach", metavar="NEW_RUN", help="teach a new run the single pass there, and export that")
    export.add_argument("--questions", metavar="PATH", help="measure on these (default: probes)")
    export.add_argument(
        "--seconds", type=float, default=120, metavar="N", help="how long to measure for (default: 120; 0 skips it)"
    )
    export.set_defaults(stopped_status=143)  # As a shell reports SIGTERM. With 0, a script would go on with no export.

    prepare = command("prepare", "Cut a corpus into memory units, and align questions to them.")
    prepare.add_argument("--corpus", required=True, metavar="PATH")
    prepare.add_argument("--out", required=True, metavar="DIR")
    prepare.add_argument("--questions", metavar="PATH")
    prepare.add_argument("--base", metavar="MODEL", help="measure lengths in its tokens (default: in characters)")

    ask = command("ask", "Answer questions. With no question and no --file, read them from standard input.", json=True)
    of_run(ask)
    ask.add_argument("question", nargs="?", metavar="QUESTION")
    ask.add_argument("--file", metavar="PATH", help='JSON Lines, {"question": ...} a line')
    ask.add_argument(
        "--history",
        action=argparse.BooleanOptionalAction,
        help="take the questions on standard input as one conversation (default: yes, unless --json)",
    )
    ask.add_argument("--explain", action="store_true", help="also show which expert each token used")
    ask.add_argument("--picture", metavar="FILE.svg", help="explain one question, and draw that too")

    search = command(
        "search", "Recall passages, the best first, with no answer. Takes questions as ask does.", json=True
    )
    of_run(search, answering=False)
    search.add_argument("question", nargs="?", metavar="QUESTION")
    search.add_argument("--file", metavar="PATH", help='JSON Lines, {"question": ...} a line')
    search.add_argument("--top", type=int, default=4, metavar="K", help="the most passages for a question (default: 4)")

    evaluate = command("eval", "Score a run.", json=True)
    of_run(evaluate)
    evaluate.add_argument("--questions", metavar="PATH", help="default: synthetic questions that training held out")

    compare = command("compare", "Measure a run beside RAG and the parametric rivals. The same command again resumes.")
    compare.add_argument("run", metavar="RUN")
    compare.add_argument("--corpus", required=True, metavar="PATH", help="the run's documents")
    compare.add_argument("--questions", required=True, metavar="PATH", help="held-out questions, with their answers")
    compare.add_argument("--out", required=True, metavar="DIR", help="gets report.html, results.json and answers.jsonl")
    compare.add_argument("--train-questions", metavar="PATH", help="for full, lora and joint training")
    compare.add_argument(
        "--methods", metavar="LIST", help=f"all, default (quick, with no training), or some of {', '.join(METHODS)}"
    )
    compare.add_argument("--base", metavar="MODEL", help="where the base model is, if it has moved")

    bench = command("bench", "Measure tokens per second and utilisation on the hardware at hand.", json=True)
    bench.add_argument(
        "--base", default=DEMO_BASE, metavar="MODEL", help=f"only its config is read (default: {DEMO_BASE})"
    )
    bench.add_argument("--profile", metavar="DIR", help="also trace a step of each stage there, for TensorBoard")

    plan = command("plan", "Say whether a job fits on a TPU slice or on GPUs, without having them.", json=True)
    plan.add_argument("--base", required=True, metavar="MODEL", help="its weights are not read")
    chips = plan.add_mutually_exclusive_group(required=True)
    chips.add_argument("--tpu", metavar="TYPE", help="such as v5e-16, v5p-32 or v6e-8")
    chips.add_argument("--gpu", metavar="TYPE", help="such as h100, l4, or a100-8 for eight")
    plan.add_argument("--corpus", metavar="PATH", help="also estimate hours, disk and host memory for these documents")
    plan.add_argument("--units", type=int, metavar="N", help="only count what so many units need. It compiles nothing")
    plan.add_argument("--questions", metavar="PATH", help="with --corpus")
    plan.add_argument("--data", metavar="DIR", help="what `ring prepare` made, in place of --corpus")

    for sub in (train, prime, add, update, prepare, ask, search, evaluate, compare, plan, export):
        sub.add_argument(
            "--field",
            dest="fields",
            action="append",
            default=[],
            metavar="FIELD=NAME",
            help="your own name for a field of the files, such as text=body_html; can be repeated",
        )

    command("info", "Describe a run.", gin=False, json=True).add_argument("run", metavar="RUN")
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    rewritten = [f"--gin_param={_binding(word)}" if word.startswith("--gin.") else word for word in argv]
    parser = _parser()
    arguments, rest = parser.parse_known_args(rewritten)
    # argparse misses an optional positional that comes after a flag, as in `ring ask RUN --json QUESTION`.
    if vars(arguments).get("question", "") is None and len(rest) == 1 and not rest[0].startswith("--"):
        arguments.question = rest.pop()
    require(not rest, f"Unrecognised arguments: {' '.join(rest)}. See `ring {arguments.command} --help`.")
    if pairs := [typed.partition("=") for typed in vars(arguments).pop("fields", ())]:
        require(all(name.strip() for _, _, name in pairs), "--field takes FIELD=NAME, such as text=body_html.")
        mapped = {field.strip().lower(): name for field, _, name in pairs}
        arguments.gin_params = [*arguments.gin_params, f"DataSettings.fields = {mapped!r}"]
    return arguments


def _binding(flag: str) -> str:
    """`--gin.a.b=1` as `a.b = 1`. A shell strips quotes, so a value that is no literal or macro is taken as text."""
    name, equals, value = flag.removeprefix("--gin.").partition("=")
    require(equals, f"{flag} has no value. Write {flag}=VALUE.")
    try:
        ast.literal_eval(value.strip())
    except (SyntaxError, ValueError):
        value = value if value.startswith(("%", "@", "[", "(", "{")) else repr(value)
    return f"{name} = {value}"
