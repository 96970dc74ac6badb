"""Asks an exported model questions with transformers alone, and scores what it recalls and answers.

python -m benchmarks.exported exported/ ring_jax/bundled/demo_heldout.jsonl
"""

import argparse
import json
import pathlib
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from ring_jax.corpus.text import markup
from ring_jax.scoring.intervals import proportion
from ring_jax.scoring.matching import has_answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("questions", type=pathlib.Path, help='JSON Lines of {"question", "answers"}')
    args = parser.parse_args()
    rows = [*map(json.loads, args.questions.read_text(encoding="utf-8").splitlines())]
    tokenizer: Any = AutoTokenizer.from_pretrained(args.folder, padding_side="left")
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model: Any = AutoModelForCausalLM.from_pretrained(args.folder)
    written = model.generate(**prompts)
    texts = tokenizer.batch_decode(written[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
    pairs = [(markup.parse(text), row["answers"]) for text, row in zip(texts, rows, strict=True)]
    recalled = (bool(one.evidence and has_answer(one.evidence.content, gold)) for one, gold in pairs)
    print(f"{rows[0]['question']}\n{texts[0]}\n")
    print("The passage holds the answer:", proportion(recalled))
    print("HasAnswer:", proportion(has_answer(one.answer, gold) for one, gold in pairs))


if __name__ == "__main__":
    main()
