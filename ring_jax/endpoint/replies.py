"""What teachers and judges ask of a language model, wherever it runs."""

from collections.abc import Callable, Sequence

# One reply for each prompt, in order. None stands for a call that failed.
Generate = Callable[[Sequence[str]], list[str | None]]


def without_thinking(reply: str) -> str:
    """What a reasoning model said after its think block; nothing, if it ran out of tokens inside one."""
    # Some chat templates open the block themselves, so the closing tag may come alone.
    return reply.rpartition("</think>")[2].partition("<think>")[0].strip()
