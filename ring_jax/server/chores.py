"""Replies to what a chat client asks on its own account: a title, tags or follow-ups for a conversation."""

import json
import re
from collections.abc import Sequence

from ring_jax.corpus.text.words import STOP_WORDS, find_words
from ring_jax.data.chat import Turn

_WANTS_JSON = re.compile(r'\{\s*"(title|tags|follow_ups|queries|text)"\s*:')
_WANTS_A_TITLE = re.compile(
    r"(?is)\b(?:generate|create|provide|write|suggest)\b.{0,80}\btitle\b.{0,200}\b(?:conversation|chat)\b"
)
_USERS_TURN = re.compile(r"(?im)^(?:user|human): *(\S.*)")
_LONGEST_TITLE, _TAGS = 48, 3


def reply_to(history: Sequence[Turn], request: str) -> str | None:
    """Such a request has the conversation written out inside it. For any other there is no reply here."""
    if any(turn.role != "system" for turn in history) or not (turns := _USERS_TURN.findall(request)):
        return None
    title = turns[0] if len(turns[0]) <= _LONGEST_TITLE else f"{turns[0][:_LONGEST_TITLE].rsplit(' ', 1)[0]}..."
    instructions = request[: _USERS_TURN.search(request).start()]  # type: ignore[union-attr]
    if "<chat_history>" in instructions and (wanted := _WANTS_JSON.search(instructions)):
        words = dict.fromkeys(word[0].lower() for word in find_words(turns[0]))
        tags = sorted((word for word in words if word not in STOP_WORDS), key=len, reverse=True)[:_TAGS]
        values = {"title": title, "tags": tags, "follow_ups": [], "queries": turns[-1:], "text": ""}
        return json.dumps({wanted[1]: values[wanted[1]]}, ensure_ascii=False)
    return title if _WANTS_A_TITLE.search(instructions) else None
