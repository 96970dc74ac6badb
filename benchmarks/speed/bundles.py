"""Reads the TPU compiler's schedule of a Pallas kernel. A bundle is what a core issues in one cycle."""

import dataclasses
import os
import pathlib
import re
from typing import Self

_SUFFIX = "-final_bundles.txt"
_ADDRESS = r"^ *(0x[0-9a-f]+|\d+) "


@dataclasses.dataclass(frozen=True)
class Bundles:
    """Of one grid step."""

    total: int
    guarded: tuple[int, ...]
    """In each `pl.when`, in order."""

    @classmethod
    def read(cls, file: pathlib.Path) -> Self:
        text = file.read_text()
        jumps = re.findall(rf"{_ADDRESS}.*sbr\.rel.* target = \$region(\d+)", text, re.M)
        spans = []
        for start, region in jumps:
            landing = re.search(rf"{_ADDRESS}PF:.*(?:End|End empty) region {region}\b", text, re.M)
            if landing and int(landing[1], 0) > int(start, 0):
                spans.append(range(int(start, 0), int(landing[1], 0)))
        innermost = [span for span in spans if not any(other.start in span[1:] for other in spans)]
        return cls(len(re.findall(rf"{_ADDRESS}.*\{{", text, re.M)), tuple(map(len, innermost)))


def dump_to(folder: pathlib.Path) -> None:
    """It must be called before the compiler is loaded."""
    os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"


def take(folder: pathlib.Path, prefix: str) -> list[Bundles]:
    """Of the kernels whose names start so, in the order of their names. It empties the folder."""
    files = sorted(folder.glob(f"*-{prefix}*{_SUFFIX}"), key=lambda file: file.name.partition("-")[2])
    found = [*map(Bundles.read, files)]
    for file in folder.iterdir():
        file.unlink()
    return found
