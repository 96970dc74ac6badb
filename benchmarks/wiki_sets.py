"""Rebuilds the wiki-dev and wiki-test sets from XQuAD's English file.

    python benchmarks/wiki_sets.py xquad.en.json data/

XQuAD (Artetxe, Ruder and Yogatama, 2019; https://github.com/google-deepmind/xquad) comes from SQuAD v1.1 (Rajpurkar
et al., 2016) and Wikipedia. It is under CC BY-SA 4.0, and so are the sets that this script writes.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ARTICLES = {"wiki-dev": range(3, 44, 5), "wiki-test": range(1, 42, 5)}
PARAGRAPHS = 3
TRAIN_IDS = Path(__file__).with_name("wiki_train_ids.json")

# A fixed rule, and not the package's sentence splitter, so that the sets never change with a library's version.
_SENTENCE_GAP = re.compile(r'(?<=[^A-Z.][.!?])\s+(?=[A-Z"(])')


def reference(context: str, answer: Json) -> str:
    """The sentence that holds the answer."""
    start, end = answer["answer_start"], answer["answer_start"] + len(answer["text"])
    gaps = list(_SENTENCE_GAP.finditer(context))
    first = max((gap.end() for gap in gaps if gap.end() <= start), default=0)
    last = min((gap.start() for gap in gaps if gap.start() >= end), default=len(context))
    return context[first:last].strip()


def cut(articles: list[Json], train_ids: list[str]) -> dict[str, list[Json]]:
    """The rows of each file of one set."""
    corpus, questions = [], {}
    for article in articles:
        name = article["title"]
        paragraphs = sorted(article["paragraphs"], key=lambda paragraph: len(paragraph["context"]))[:PARAGRAPHS]
        text = "\n\n".join(paragraph["context"] for paragraph in paragraphs)
        corpus.append({"id": name, "title": name.replace("_", " "), "text": text})
        for paragraph in paragraphs:
            for asked in paragraph["qas"]:
                questions[asked["id"]] = {
                    "id": asked["id"],
                    "question": asked["question"].strip(),
                    "answers": [answer["text"] for answer in asked["answers"]],
                    "document": name,
                    "reference": reference(paragraph["context"], asked["answers"][0]),
                }
    train = [questions.pop(identifier) for identifier in train_ids]
    seen = {row["document"] for row in train}
    heldout = [{**row, "seen_document": row["document"] in seen} for row in questions.values()]
    return {"corpus": corpus, "train": train, "heldout": heldout}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("xquad", type=Path, help="the path of xquad.en.json")
    parser.add_argument("out", type=Path, help="the folder in which to make wiki-dev/ and wiki-test/")
    args = parser.parse_args()
    articles = json.loads(args.xquad.read_text(encoding="utf-8"))["data"]
    train_ids = json.loads(TRAIN_IDS.read_text(encoding="utf-8"))
    for name, indices in ARTICLES.items():
        (args.out / name).mkdir(parents=True, exist_ok=True)
        for part, rows in cut([articles[index] for index in indices], train_ids[name]).items():
            file = args.out / name / f"{part}.jsonl"
            file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
            print(f"{file}: {len(rows)} rows")


if __name__ == "__main__":
    main()
