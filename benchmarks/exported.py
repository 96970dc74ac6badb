"""Asks a run's export questions in transformers and in llama.cpp, and compares their greedy tokens with ours.

    python -m benchmarks.exported RUN EXPORT QUESTIONS [--llama-cpp CHECKOUT]

For llama.cpp, llama-server must be on the PATH. Each server uses its own copy of the template and the tokenizer.
"""

import argparse
import concurrent.futures
import pathlib
import tempfile
from collections.abc import Sequence
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import ring_jax
from benchmarks import llama_cpp
from ring_jax.corpus.text import markup
from ring_jax.decode.sampler import Rules, generate
from ring_jax.evaluation.evaluate import read_gold

Turn = tuple[list[int], list[int]]
"""A prompt's tokens, and its response's."""


def in_transformers(export: pathlib.Path, questions: Sequence[str]) -> list[Turn]:
    tokenizer: Any = AutoTokenizer.from_pretrained(export)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(export)
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids, masks = prompts["input_ids"], prompts["attention_mask"].bool()
    written = model.generate(**prompts)[:, ids.shape[1] :].tolist()
    return [(row[mask].tolist(), tokens) for row, mask, tokens in zip(ids, masks, written, strict=True)]


def in_llama_cpp(model: pathlib.Path, questions: Sequence[str], limit: int) -> list[Turn]:
    slots = len(questions)
    with (
        llama_cpp.serving(model, "--parallel", str(slots), "--ctx-size", str(1024 * slots)) as ask,
        concurrent.futures.ThreadPoolExecutor(slots) as pool,
    ):
        return [*pool.map(ask, questions, [limit] * slots)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("export", type=pathlib.Path)
    parser.add_argument("questions")
    parser.add_argument("--count", type=int, default=12, help="of questions, spread over the file")
    parser.add_argument("--llama-cpp", type=pathlib.Path, metavar="CHECKOUT", help="it has convert_hf_to_gguf.py")
    parser.add_argument("--kinds", nargs="+", default=["f32", "q8_0"], help="of GGUF file")
    args = parser.parse_args()
    gold = read_gold(args.questions)
    questions = [one.question for one in gold[:: max(len(gold) // args.count, 1)][: args.count]]
    ring = ring_jax.load(args.run)
    memory, chat = ring.memory, ring.memory.chat
    limit, prompts = (
        memory.shape.longest_response(ring.settings.search.max_answer_tokens),
        [*map(chat.prompt, questions)],
    )

    def ended(tokens: list[int]) -> list[int]:
        return tokens[: next((at for at, token in enumerate(tokens) if token in chat.stop_ids), None)]

    ours = [*map(ended, generate(memory.model, prompts, limit, Rules.of(chat.stop_ids)))]

    def report(server: str, turns: Sequence[Turn]) -> None:
        written = [ended(tokens) for _, tokens in turns]
        passages = ([markup.parse(chat.decode(tokens)).evidence for tokens in some] for some in (written, ours))
        pairs = ([prompt for prompt, _ in turns], prompts), (written, ours), (*passages,)
        same = (f"{sum(a == b for a, b in zip(*pair, strict=True))} of {len(turns)}" for pair in pairs)
        print(f"| {server} | {' | '.join(same)} | {sum(map(len, written)):,} |", flush=True)

    print("| server | same prompt | same response, token for token | same passage | tokens written |")
    print("| --- " * 5 + "|")
    report("transformers", in_transformers(args.export, questions))
    for kind in args.kinds if args.llama_cpp else ():
        with tempfile.TemporaryDirectory() as folder:
            model = llama_cpp.converted(args.llama_cpp, args.export, pathlib.Path(folder) / "model.gguf", kind)
            report(f"llama.cpp, {kind}", in_llama_cpp(model, questions, limit))


if __name__ == "__main__":
    main()
