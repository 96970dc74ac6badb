"""The one thread that runs the model.

Each turn of its loop searches for all the requests that have a slot to go to, as one batch, and then writes a few
more tokens of every response that the base model is writing. A quotation needs no writing, and leaves after its search.
"""

import collections
import contextlib
import dataclasses
import itertools
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence

from ring_jax.answering.description import Overview
from ring_jax.answering.generation import Request, filled
from ring_jax.answering.records import Answer, Passage, Query
from ring_jax.asking import begun, is_unwritten, passages
from ring_jax.data.chat import History
from ring_jax.decode.slots import Slots
from ring_jax.server.current import Current
from ring_jax.server.limits import Limits, Refusal

_TOKENS_A_STEP = 4
_IDLE_SECONDS, _GATHERING_SECONDS = 1.0, 0.01


@dataclasses.dataclass(frozen=True)
class Progress:
    answer: Answer
    tokens: int = 0
    finish: str | None = None
    """OpenAI's reason, once the answer is whole."""


Event = Progress | list[Passage] | Overview | Refusal


@dataclasses.dataclass(eq=False)
class Ticket:
    question: str
    history: History
    max_tokens: int | None = None
    top: int | None = None
    """Asks for so many passages, and no answer."""
    overview: bool = False
    """Asks what the documents are."""
    deliver: Callable[[Event], object] = lambda event: None
    """Called on the engine's thread."""
    withdrawn: bool = False


class Engine:
    def __init__(self, current: Current, limits: Limits) -> None:
        self.current, self.limits = current, limits
        self._slots = self._new_slots()
        self._waiting: collections.deque[Ticket] = collections.deque()
        self._searching: list[Ticket] = []
        self._writing: dict[int, tuple[Ticket, Answer]] = {}
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def _new_slots(self) -> Slots:
        library = self.current.ring.library
        return Slots(library.base, library.chat.stop_ids, self.limits.slots, self.limits.context)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def active(self) -> int:
        return len(self._searching) + len(self._writing)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, ticket: Ticket) -> None:
        with self._changed:
            if self.waiting + self.active >= self.limits.slots + self.limits.queue:
                message = f"The server is full: {self.limits.queue} requests are waiting. Try again shortly."
                raise Refusal(429, message, "rate_limit_exceeded")
            self._waiting.append(ticket)
            self._changed.notify()

    def withdraw(self, ticket: Ticket) -> None:
        """Its place in the queue is freed at once, and its slot after the step that is under way."""
        with self._changed:
            ticket.withdrawn = True
            if ticket in self._waiting:
                self._waiting.remove(ticket)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        crowded = False
        while not self._closed:
            self._admit(crowded)
            crowded = len(self._searching) > 1
            self.current.refresh()
            with self._failing(self._searching):
                self._search(self._searching)
            self._searching = []
            with self._failing([ticket for ticket, _ in self._writing.values()]):
                self._write()

    @contextlib.contextmanager
    def _failing(self, tickets: Sequence[Ticket]) -> Iterator[None]:
        """A failure, such as a device that is out of memory, costs these requests. The next may fare better."""
        try:
            yield
        except Exception:
            traceback.print_exc()
            if not self._slots.is_sound:
                tickets = [*tickets, *(ticket for ticket, _ in self._writing.values())]
                del self._slots
                self._slots, self._writing = self._new_slots(), {}
            for ticket in tickets:
                ticket.withdrawn = True
                ticket.deliver(Refusal(500, "The server failed on this request. Its log has the cause."))

    def _admit(self, crowded: bool) -> None:
        free = self.limits.slots - len(self._writing)
        with self._changed:
            if not self._writing:
                self._changed.wait_for(lambda: self._waiting or self._closed, _IDLE_SECONDS)
                # Under load, a moment's wait fills a batch that would otherwise be two.
                self._changed.wait_for(lambda: self.waiting >= free, _GATHERING_SECONDS * crowded)
            self._searching = [self._waiting.popleft() for _ in range(min(free, self.waiting))]

    def _search(self, tickets: Sequence[Ticket]) -> None:
        recipe, library, search = self.current.ring.recipe, self.current.ring.library, self.current.search
        if self.current.is_outdated:
            for ticket in tickets:
                ticket.deliver(
                    Refusal(503, "The run has changed or is gone, and cannot be loaded. The server's log says why.")
                )
            return
        for ticket in filter(lambda one: one.overview, tickets):
            ticket.deliver(self.current.overview())
        asking = (ticket for ticket in tickets if not ticket.overview)
        for top, alike in itertools.groupby(sorted(asking, key=lambda one: one.top or 0), lambda one: one.top):
            if not (some := [ticket for ticket in alike if not ticket.withdrawn]):
                continue
            queries = [Query(one.question, one.history) for one in some]
            if top:
                for ticket, found in zip(some, passages(recipe, library, queries, search, top), strict=True):
                    ticket.deliver(found)
                continue
            for ticket, answer in zip(some, begun(recipe, library, queries, search), strict=True):
                (self._enter if is_unwritten(answer, search) else self._finish)(ticket, answer)

    def _finish(self, ticket: Ticket, answer: Answer) -> None:
        chat = self.current.ring.library.chat
        tokens = chat.encode(answer.answer)
        if len(kept := tokens[: ticket.max_tokens]) < len(tokens):
            answer = dataclasses.replace(answer, answer=chat.decode(kept).rstrip("\ufffd"))
        ticket.deliver(Progress(answer, len(kept), "length" if len(kept) < len(tokens) else "stop"))

    def _enter(self, ticket: Ticket, answer: Answer) -> None:
        chat, search, context = self.current.ring.library.chat, self.current.search, self.limits.context
        request, limit = Request.of(answer, search, ticket.history), search.most_tokens(answer.searched)
        # Past its limit, a small model only runs on from a passage. A general response may be as long as is asked.
        limit = min(ticket.max_tokens or limit, limit if answer.evidence else context)
        prompt = request.prompt(chat, self.limits.room(limit))
        if len(prompt) >= context:
            message = f"The messages and the passage do not fit the server's {context} tokens. Raise --context."
            ticket.deliver(Refusal(400, message, "context_length_exceeded"))
            return
        ticket.deliver(Progress(answer))
        slot = min(set(range(self.limits.slots)) - self._writing.keys())
        self._slots.enter(slot, prompt, min(limit, context - len(prompt)), request.bonuses(chat))
        self._writing[slot] = ticket, answer

    def _write(self) -> None:
        if not self._writing:
            return
        chat, rows = self.current.ring.library.chat, self._slots.step(_TOKENS_A_STEP)
        for slot, (ticket, answer) in [*self._writing.items()]:
            tokens, ended = rows[slot]
            ended |= (stopped := chat.has_ended(tokens))
            if ended or ticket.withdrawn:
                self._slots.leave(slot)
                del self._writing[slot]
            finish = ("stop" if stopped else "length") if ended else None
            if ended or not answer.evidence:  # What is read from a passage may yet lose its start.
                ticket.deliver(Progress(filled(answer, chat.reply(tokens, finished=ended)), len(tokens), finish))
