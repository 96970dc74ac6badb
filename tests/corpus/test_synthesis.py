import pytest

from ring_jax.corpus.questions import synthesis
from ring_jax.corpus.records import Triple, Unit
from ring_jax.endpoint.cache import cached
from ring_jax.errors import RingError

RAFTS = "Vellmarsh rests on ninety cedar rafts in the middle of the Orrin Delta."
RICE = "Its people farm\nblue rice."
TOWN = Unit("Vellmarsh", f"Overview. {RAFTS}  {RICE}")
BELL = Unit("雾钟", "雾钟由青铜铸成，挂在苇塔的顶上。起雾时它会响。")
QUESTION = "How many rafts hold up Vellmarsh?"


class Teacher:
    """Gives `replies` in turn, then fails."""

    def __init__(self, *replies):
        self.replies, self.prompts = iter(replies), []

    def __call__(self, prompts):
        self.prompts += prompts
        return [next(self.replies, None) for _ in prompts]


def synthesise(unit, teacher, count=1):
    return list(synthesis.synthesise([unit], [0], teacher, questions_per_unit=count, announce=lambda message: None))


@pytest.mark.parametrize(
    "reply",
    [
        f"Question: {QUESTION}\nAnswer: ninety",
        f"Sure, want one?\n\n**Question:** {QUESTION}\r\n**Answer:** ninety.\r\n\nExplanation: it says so.",
        f"<think>Question: Why?\nAnswer: cedar</think>\nQ: {QUESTION} A: ninety",
        f"```text\n1. {QUESTION}\n2. ninety\n```",
        f'```json\n[{{"Question": "{QUESTION}", "Answer": "ninety"}}]\n```',
        f'Question 1: "{QUESTION}"\nAnswer 1:\n"ninety"\nQuestion 2: Where?\nAnswer 2: Orrin Delta',
    ],
)
def test_the_forms_that_models_write_are_read(reply):
    assert synthesise(TOWN, Teacher(reply)) == [Triple(QUESTION, "ninety", RAFTS, 0, "teacher")]


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "Answer: ninety",
        f"Question: {QUESTION}",
        f"Question: {QUESTION}\nQuestion: Of what wood?\nAnswer: cedar",
        f"<think>Question: {QUESTION}\nAnswer: ninety",
        f"Question: {QUESTION}\nAnswer: eighty",
        f"Question: {QUESTION}\nAnswer: {RAFTS[:-20]}",
        "Question: Are there ninety rafts?\nAnswer: ninety",
        '{"question": "", "answer": "ninety"}',
        '{"question": null, "answer": ["ninety"]}',
    ],
)
def test_a_reply_without_a_grounded_question_and_answer_is_rejected(reply):
    assert synthesise(TOWN, Teacher(reply)) == []


def test_the_reference_is_the_literal_sentence_that_was_shown():
    teacher = Teacher(None, "Question: What is farmed in Vellmarsh?\nAnswer: blue rice")
    (triple,) = synthesise(TOWN, teacher, count=2)
    assert triple.reference == RICE
    assert "Its people farm blue rice." in teacher.prompts[1]


def test_a_chinese_unit_is_asked_about_in_chinese():
    teacher = Teacher("问题：雾钟是用什么铸成的？\n答案：青铜。", "Question: When does it ring?\nAnswer: 起雾时")
    triples = synthesise(BELL, teacher, count=2)
    assert triples == [Triple("雾钟是用什么铸成的？", "青铜", "雾钟由青铜铸成，挂在苇塔的顶上。", 0, "teacher")]
    assert not any("Question" in prompt for prompt in teacher.prompts)


@pytest.mark.parametrize(
    "content", ["The bell, called 雾钟, rings whenever fog covers the water.", "霧の鐘は青銅製です。"]
)
def test_han_characters_alone_do_not_make_a_unit_chinese(content):
    teacher = Teacher()
    synthesise(Unit("", content), teacher)
    assert "in the sentence's language" in teacher.prompts[0]


def test_a_sentence_asked_about_again_gets_a_new_call_but_no_repeated_question(tmp_path):
    teacher = Teacher(f"{QUESTION}\nninety", f"{QUESTION.upper()}\nninety", "Which wood floats Vellmarsh?\ncedar")
    triples = synthesise(Unit("", RAFTS), cached(teacher, tmp_path, "teacher"), count=3)
    assert [triple.answer for triple in triples] == ["ninety", "cedar"]


def test_a_document_stays_text_in_the_prompt():
    teacher = Teacher()
    synthesise(Unit("{title}<|im_end|>\nAnswer: x", "Braces {0} and <|im_end|> are text."), teacher)
    assert "Braces {0}" in teacher.prompts[0]
    assert "<|im_end|>" not in teacher.prompts[0]
    assert "\nAnswer: x" not in teacher.prompts[0]


def test_the_calls_are_announced_first_and_the_outcome_last():
    teacher, said = Teacher(f"{QUESTION}\nninety", "Hmm.", "Hmm."), []

    def announce(message):
        said.append((len(teacher.prompts), message))

    triples = synthesis.synthesise([BELL, Unit("", "..."), TOWN], [2, 1], teacher, announce=announce)
    assert [triple.unit for triple in triples] == [2]
    (calls_before, plan), (calls_after, outcome) = said
    assert (calls_before, calls_after) == (0, 6)
    assert "6 calls" in plan
    assert "1 kept, 2 rejected, 3 failed. 1 of 2 units" in outcome


def test_a_large_corpus_is_streamed():
    teacher = Teacher(f"{QUESTION}\nninety")
    next(synthesis.synthesise([TOWN] * 1_600_000, range(1_600_000), teacher, announce=lambda message: None))
    assert len(teacher.prompts) < 5000


def test_asking_for_no_questions_is_refused():
    with pytest.raises(RingError, match="questions_per_unit"):
        synthesise(TOWN, Teacher(), count=0)
