"""Answers a second from `ring serve`, for one client and for eight; and whether its memory stays flat.

python -m benchmarks.serving RUN --questions nq-1k/test.jsonl.gz --general user_oriented_instructions.jsonl

Both numbers of clients send the same requests, and each client sends its next as soon as it has a reply.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import httpx

from ring_jax.corpus import readers

_CLIENTS, _GENERAL_TOKENS = 8, 64


@contextlib.contextmanager
def _server(run: str, more: Sequence[str]) -> Iterator[httpx.Client]:
    began, words = time.perf_counter(), [sys.executable, "-m", "ring_jax", "serve", run, "--port=0", *more]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.match(r"Serving .* at (\S+)", line):
                    print(f"seconds to start: {time.perf_counter() - began:.0f}")
                    with httpx.Client(base_url=found[1], timeout=600) as client:
                        yield client
                    return
        finally:
            process.terminate()


def _metric(client: httpx.Client, name: str) -> float:
    return float(re.findall(rf"(?m)^{name} (.*)", client.get("/metrics").text)[0])


def _load(client: httpx.Client, requests: Sequence[str], clients: int) -> tuple[float, list[Any]]:
    def reply(text: str) -> Any:
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": _GENERAL_TOKENS}
        return client.post("/v1/chat/completions", json=body).raise_for_status().json() | {"id": 0, "created": 0}

    began = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        replies = [*pool.map(reply, requests)]
    return len(requests) / (time.perf_counter() - began), replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--questions", required=True)
    parser.add_argument("--general", required=True)
    parser.add_argument("--count", type=int, default=64, help="requests of each kind")
    parser.add_argument("--soak", type=int, default=1000, help="further requests, over which memory is watched")
    args, for_the_server = parser.parse_known_args()
    kinds = {
        "on the documents": [row.question for row in readers.read_questions(args.questions)],
        "general": [row.prompt for row in readers.read_instructions(args.general) if len(row.prompt) < 500],
    }
    with _server(args.run, for_the_server) as client:
        compiled = _metric(client, "ring_compilations_total")
        print(f"\n| answers a second | 1 client | {_CLIENTS} clients | times as many | replies that differ |")
        print("| --- " * 5 + "|")
        for kind, requests in kinds.items():
            (one, alone), (many, together) = (_load(client, requests[: args.count], n) for n in (1, _CLIENTS))
            differing = sum(first != second for first, second in zip(alone, together, strict=True))
            print(f"| {kind} | {one:.2f} | {many:.2f} | {many / one:.1f} | {differing} of {len(alone)} |", flush=True)
        mixed, sizes = itertools.cycle(itertools.chain(*zip(*kinds.values(), strict=False))), []
        for _ in range(4 if args.soak else 0):
            _load(client, [*itertools.islice(mixed, args.soak // 4)], _CLIENTS)
            sizes.append(f"{_metric(client, 'process_resident_memory_bytes') / 1e6:,.0f}")
        if sizes:
            print(f"MB of memory after each quarter of {args.soak:,} more requests: {' / '.join(sizes)}")
        print(f"programs compiled after start-up: {_metric(client, 'ring_compilations_total') - compiled:.0f}")


if __name__ == "__main__":
    main()
