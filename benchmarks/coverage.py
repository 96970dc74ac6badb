"""Prepares files that are both a corpus and questions, such as XQuAD's, and says what was lost.

python -m benchmarks.coverage xquad.en.json xquad.zh.json [--base MODEL]
"""

import argparse
import collections
import tempfile

from ring_jax.corpus.readers import read_documents
from ring_jax.jobs.preparing import prepare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--base")
    args = parser.parse_args()
    for file in args.files:
        with tempfile.TemporaryDirectory() as folder:
            data = prepare(file, folder, questions=file, base=args.base)
            kept: dict[str, list[str]] = collections.defaultdict(list)
            for unit in data.units:
                kept[unit.source] += unit.content.split()
            changed = [one.id for one in read_documents(file) if "".join(one.text.split()) != "".join(kept[one.id])]
            counts = data.report["counts"]
        print(
            f"{file}: {counts['train'] + counts['validation']:,} of {counts['questions']:,} questions aligned. "
            f"Documents that their units do not spell out, white space aside: {len(changed)} of {counts['documents']}."
        )


if __name__ == "__main__":
    main()
