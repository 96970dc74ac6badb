"""Cuts a set from one of XQuAD's files: its first paragraphs, with every third question for training.

    python -m benchmarks.xquad_part xquad.zh.json OUT --paragraphs 60

XQuAD (Artetxe, Ruder and Yogatama, 2019) is under CC BY-SA 4.0, and so is what this script writes.
"""

import argparse
import json
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("xquad", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--paragraphs", type=int, required=True)
    args = parser.parse_args()
    articles = json.loads(args.xquad.read_text(encoding="utf-8"))["data"]
    paragraphs = [(article["title"].replace("_", " "), one) for article in articles for one in article["paragraphs"]]
    corpus, questions = [], []
    for number, (title, paragraph) in enumerate(paragraphs[: args.paragraphs]):
        corpus.append({"id": f"p{number}", "title": title, "text": paragraph["context"]})
        questions += [
            {
                "question": one["question"],
                "answers": [gold["text"] for gold in one["answers"]],
                "document": f"p{number}",
            }
            for one in paragraph["qas"]
        ]
    test = [question for number, question in enumerate(questions) if number % 3]
    args.out.mkdir(parents=True, exist_ok=True)
    for name, rows in {"corpus": corpus, "train": questions[::3], "test": test}.items():
        text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (args.out / f"{name}.jsonl").write_text(text, encoding="utf-8")
        print(f"{name}.jsonl: {len(rows)} rows")


if __name__ == "__main__":
    main()
