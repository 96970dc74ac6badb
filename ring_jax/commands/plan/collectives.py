"""Counts the bytes that a compiled program passes through collectives, from its HLO text."""

import math
import re

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(.*)$", re.M)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-done)?")
_CALLED = re.compile(r"(?:calls|body|\w+_computations?)=\{?((?:%[\w.\-]+(?:, (?=%))?)+)")


def collective_bytes(hlo: str) -> int:
    """On one device, in one run. A collective counts for the larger of its input and output, each time that it runs.

    Every branch of a conditional is counted, and a loop with no fixed length is counted once.
    """
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}

    def total(name: str, chains: set[str]) -> int:
        instructions = _INSTRUCTION.findall(bodies[name])
        shapes = {result: shape for result, shape, *_ in instructions}
        count = 0
        for _, shape, opcode, operands, attributes in instructions:
            if collective := _COLLECTIVE.fullmatch(opcode):
                # To overlap a collective with other work, the TPU compiler repeats it in a chain of fusions.
                if chain := re.search(r'chain_id="(\d+)"', attributes):
                    if chain[1] in chains:
                        continue
                    chains.add(chain[1])
                inputs = "" if collective[2] else " ".join(shapes[one] for one in _names(operands))
                count += max(_bytes(shape), _bytes(inputs))
            for called in _names(" ".join(_CALLED.findall(attributes))):
                if opcode == "while":
                    count += _trips(attributes, bodies) * total(called, set())
                else:
                    count += total(called, chains)
        return count

    return total(next(name for entry, name, _ in found if entry), set())


def _names(text: str) -> list[str]:
    return re.findall(r"%([\w.\-]+)", text)


def _bytes(shape: str) -> int:
    return (
        sum(int(bits or 8) * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in _ARRAY.findall(shape))
        // 8
    )


def _trips(attributes: str, bodies: dict[str, str]) -> int:
    """A scan's condition is that its counter is below a constant."""
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes):
        return int(known[1])
    condition = bodies[_names(attributes.partition("condition=")[2])[0]]
    limit = re.search(r"s32\[\]\S* constant\((\d+)\)", condition)
    return int(limit[1]) if limit and re.search(r"ROOT .* compare\(.*direction=LT", condition) else 1
