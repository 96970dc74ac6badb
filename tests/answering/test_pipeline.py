"""What the pipeline makes of a finder's and a reader's verdicts, which these tests script."""

import types

import numpy as np
import pytest

from ring_jax.answering import pipeline
from ring_jax.answering.readers import Judged
from ring_jax.answering.records import Candidate, Query
from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import quotes
from ring_jax.data.responses import Context, Marker, Response
from ring_jax.settings.answering import Search

UNITS = [
    Unit("Quill", "Quill engines were built by Ida Marsh.", "quill"),
    Unit("Moths", "Moths eat copper.", "moths"),
    Unit("Ida Marsh", "She was born in Orvale.", "ida"),
    Unit("Stalls", "If the engine stalls, run:", "stalls"),
    Unit("Stalls", "```\nquill reset\n```", "stalls"),
]
SEARCH = Search(width=4)


@pytest.fixture
def library(chat):
    def made(found, needs, response, led_to=(), garbled=(), says_yes_or_no=True):
        """A passage answers if it has all that the reader `needs`."""

        def judge(cases):
            def write(some, _):
                return [Response(*response, quotes.found(response[1], cases[i].context.text)) for i in some]

            return Judged(
                np.array([6 * np.mean([x in one.context.text for x in needs]) ** 2 - 3 for one in cases]), write
            )

        def neighbours(one, steps):
            rows = (one.cue + step for step in steps if 0 <= one.cue + step < len(UNITS))
            return [Candidate(1, row) for row in rows if UNITS[row].source == one.source]

        finder = types.SimpleNamespace(
            find=lambda queries, _: [[Candidate(1, row) for row in (led_to if x.recalled else found)] for x in queries],
            recite=lambda some, _: [
                Unit(UNITS[x.cue].title, UNITS[x.cue].content + "?" * (x.cue in garbled)) for x in some
            ],
            neighbours=neighbours,
        )
        sources = {unit.content: unit.source for unit in UNITS}
        catalog = types.SimpleNamespace(find=lambda unit: (sources.get(unit.content), 0), location=lambda _: None)
        reader = types.SimpleNamespace(judge=judge)
        base = types.SimpleNamespace(execution=types.SimpleNamespace(steady=False))
        return types.SimpleNamespace(
            base=base, finder=finder, reader=reader, catalog=catalog, chat=chat, says_yes_or_no=says_yes_or_no
        )

    return made


def ask(library, search=SEARCH):
    return pipeline.answers(library, [Query("Where?")], search)[0]


def test_a_second_hop_brings_the_passage_that_the_first_leads_to(library):
    own = library([1, 0], ["built by", "born"], (Marker.FACT, "Orvale"), led_to=[0, 2])
    answer = ask(own)
    assert (answer.answer, answer.source, [one.source for one in answer.citations]) == (
        "Orvale",
        "ida",
        ["quill", "ida"],
    )
    assert answer.evidence.content[slice(*answer.span)] == "Orvale"
    assert [one.source for one in pipeline.passages(own, [Query("Where?")], SEARCH, 2)[0]] == ["quill", "ida"]
    assert ask(own, Search(width=4, hops=1)).declined


def test_a_passage_that_gave_the_answer_nothing_is_not_cited_and_a_title_is_not_quoted(library):
    answer = ask(library([1, 0], ["built by", "born"], (Marker.FACT, "built by"), led_to=[0, 2]))
    assert [one.source for one in answer.citations] == ["quill"]
    context = Context((UNITS[1], UNITS[2]))
    title = context.text.index(f"\n{UNITS[2].title}\n") + 1
    assert context.past_titles(title, len(context.text)) == context.spans[1]


def test_an_answer_that_introduces_code_gets_it_from_the_next_unit(library):
    answer = ask(library([3], ["stalls"], (Marker.LONG, UNITS[3].content)))
    assert answer.answer == f"{UNITS[3].content}\n\n{UNITS[4].content}" and len(answer.citations) == 2


def test_no_answer_rests_on_a_garbled_recital(library):
    given = [1, 0], ["copper"], (Marker.FACT, "copper")
    assert ask(library(*given)).answer == "copper" and ask(library(*given, garbled=[1])).declined


@pytest.mark.parametrize(("passed", "opening"), [(True, "No. "), (False, "")])
def test_a_no_comes_with_its_sentence_and_only_from_a_model_that_passed_its_exam(library, passed, opening):
    own = library([1], ["copper"], (Marker.NO, UNITS[1].content), says_yes_or_no=passed)
    assert ask(own).answer == opening + UNITS[1].content
