"""A row as general requests: Alpaca, Self-Instruct, OpenAI's messages or ShareGPT."""

from collections.abc import Iterator

from ring_jax.corpus.readers import fields
from ring_jax.corpus.readers.formats import Row
from ring_jax.corpus.records import Instruction
from ring_jax.errors import require

CHATS = ("messages", "conversations", "conversation")
_USERS, _ASSISTANTS = ("user", "human"), ("assistant", "gpt", "chatgpt", "model")


def instructions_of(row: Row) -> Iterator[Instruction]:
    has_prompt = any(name in row.fields for name in fields.PROMPT)
    chats = (name for name in CHATS if (_holds_turns(row, name) if has_prompt else row.fields.get(name) is not None))
    if chat := next(chats, None):
        yield from _first_exchange(row, chat)
        return
    prompt = fields.required(row, fields.PROMPT, may_be_empty=True)
    instances = fields.children(row, "instances") if fields.holds_rows(row, "instances") else []
    for instance in [one for one in instances if one.fields.keys() & {*fields.INPUT, *fields.RESPONSE}] or [row]:
        whole = fields.prompt(row, f"{prompt}\n\n{fields.first(instance, fields.INPUT)}".strip())
        yield Instruction(whole, fields.first(instance, fields.RESPONSE) or None)


def _holds_turns(row: Row, name: str) -> bool:
    turns = fields.children(row, name) if fields.holds_rows(row, name) else []
    return any("role" in turn.fields or "from" in turn.fields for turn in turns)


def _first_exchange(row: Row, name: str) -> Iterator[Instruction]:
    """Later turns lean on earlier ones. ShareGPT's exports hold empty chats and halves of chats, which give nothing."""
    turns = [(fields.first(turn, ("role", "from")).lower(), _said(turn)) for turn in fields.children(row, name)]
    asked = next((index for index, (role, said) in enumerate(turns) if role in _USERS and said), None)
    if asked is None:
        known = all(role in (*_USERS, *_ASSISTANTS, "system") for role, _ in turns)
        require(known, f"{row.where}: {name!r} holds no turn with the role 'user' or 'human'.")
        return
    replies = [said for role, said in turns[asked + 1 : asked + 2] if role in _ASSISTANTS and said]
    yield Instruction(fields.prompt(row, turns[asked][1]), replies[0] if replies else None)


def _said(turn: Row) -> str:
    if isinstance(turn.fields.get("content"), list):  # Parts, of which some may be images.
        return "\n".join(filter(None, (fields.first(part, ("text",)) for part in fields.children(turn, "content"))))
    return fields.first(turn, ("content", "value"))
