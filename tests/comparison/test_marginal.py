"""RAG-Sequence and RAG-Token, against brute force in transformers."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
import torch

from ring_jax.answering import generation
from ring_jax.answering.generation import Request, reading_prompt
from ring_jax.comparison.parts import joint, marginal
from ring_jax.comparison.parts.indexes import Hit, Index
from ring_jax.comparison.parts.marginal import Marginalising
from ring_jax.comparison.parts.retrieval import Retriever
from ring_jax.comparison.settings import Marginal, Retrieval
from ring_jax.corpus.records import Unit
from ring_jax.decode.likelihood import branch_log_likelihoods
from ring_jax.decode.slots import generate_all
from ring_jax.model.experts import Routing
from tests import tiny

UNITS = [Unit(*item) for item in tiny.DOCUMENTS.items()]
QUESTIONS = ["What do moths eat?", "Who wears hats?", "When?"]
FOUND = [[Hit(UNITS[0], 0.50), Hit(UNITS[1], 0.49), Hit(UNITS[2], 0.47)], [Hit(UNITS[3], 0.2), Hit(UNITS[0], 0.21)], []]


def log_probs(peer, prompt, response, bonus=()):
    """Of every token of the vocabulary, after the prompt and after each token of the response."""
    logits = peer(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 :]
    for step, row in enumerate(logits):
        for token in set(bonus) - set(response[:step]):
            row[token] += bonus[token]
    return logits.log_softmax(-1).numpy()


def of_tokens(peer, prompt, response, bonus=()):
    return log_probs(peer, prompt, response, bonus)[np.arange(len(response)), response]


def greedy(peer, chat, requests, priors):
    response = []
    while len(response) < 6 and not set(response) & set(chat.stop_ids):
        each = [log_probs(peer, chat.prompt(one.text), response, one.bonuses(chat))[-1] for one in requests]
        response.append(int((priors @ np.exp(each)).argmax()))
    return response


@pytest.mark.parametrize(
    ("bonus", "temperature"), [pytest.param(0, 0.05, marks=pytest.mark.slow), (3, 0.05), (3, 0.0005)]
)
@pytest.mark.parametrize("mode", ["token", "thorough", "fast"])
def test_decoding_matches_brute_force(reader, chat, peer, mode, bonus, temperature):
    expected = []
    for question, hits in zip(QUESTIONS, FOUND, strict=True):
        requests = [Request(question, hit.unit, bonus) for hit in hits] or [Request(question)]
        priors = torch.tensor([hit.score / temperature for hit in hits] or [0.0]).softmax(0).numpy()
        own = [greedy(peer, chat, [request], np.ones(1)) for request in requests]
        totals = [
            sum(
                prior * np.exp(float(of_tokens(peer, chat.prompt(one.text), candidate, one.bonuses(chat)).sum()))
                for one, prior, written in zip(requests, priors, own, strict=True)
                if mode == "thorough" or written == candidate
            )
            for candidate in own
        ]
        expected.append(greedy(peer, chat, requests, priors) if mode == "token" else own[np.argmax(totals)])
    wide = dataclasses.replace(reader, batch=16, copy_bonus=bonus)
    settings = Marginal(temperature=temperature, thorough=mode == "thorough")
    answers = Marginalising(wide, settings, mode == "token").read(QUESTIONS, FOUND)
    assert [answer.answer for answer in answers] == [chat.decode(tokens).strip() for tokens in expected]


def test_the_pick_tips_where_the_prior_makes_up_for_the_likelihoods_with_their_bonus(reader, chat, peer):
    requests = [Request(QUESTIONS[0], unit, 3) for unit in UNITS[:2]]
    own = [greedy(peer, chat, [one], np.ones(1)) for one in requests]
    first, second = (
        of_tokens(peer, chat.prompt(one.text), tokens, one.bonuses(chat)).sum()
        for one, tokens in zip(requests, own, strict=True)
    )
    found = [[Hit(UNITS[0], second - first + lead), Hit(UNITS[1], 0)] for lead in (0.01, -0.01)]
    by_sequence = Marginalising(
        dataclasses.replace(reader, copy_bonus=3), Marginal(temperature=1, thorough=False), False
    )
    answers = [answer.answer for answer in by_sequence.read(QUESTIONS[:1] * 2, found)]
    assert answers == [chat.decode(tokens).strip() for tokens in own] and answers[0] != answers[1]


def test_leaving_passages_unscored_never_changes_the_pick(reader, chat, monkeypatch):
    rng, questions, scored = np.random.default_rng(0), [f"Question {i}?" for i in range(200)], []
    found = [[Hit(unit, rng.normal(scale=2)) for unit in UNITS[:3]] for _ in questions]
    written = chat.encode("Moths wear hats")[:3]
    requests = [[reader.request(q, [hit]) for hit in hits] for q, hits in zip(questions, found, strict=True)]
    table = {one: dict(zip(written, np.log(rng.dirichlet([0.5] * 3)), strict=True)) for own in requests for one in own}

    def look_up(self, some, candidates):
        scored.extend(some)
        return [[table[one][token] for (token,) in own] for one, own in zip(some, candidates, strict=True)]

    monkeypatch.setattr(marginal.Prompted, "outputs", lambda *_, **__: [[token] for token in written] * len(questions))
    monkeypatch.setattr(Marginalising, "_log_likelihoods", look_up)
    answers = Marginalising(reader, Marginal(temperature=1), False).read(questions, found)
    for answer, own, hits in zip(answers, requests, found, strict=True):
        totals = np.exp([hit.score for hit in hits]) @ np.exp([[*table[one].values()] for one in own])
        assert answer.answer == chat.decode([written[totals.argmax()]]).strip()
    assert len(questions) < len(scored) < 2 * len(questions)


@pytest.mark.parametrize("by_token", [True, False])
def test_one_passage_is_plain_rag(reader, by_token):
    found = [hits[:1] for hits in FOUND]
    plain = reader.read(QUESTIONS, found)
    method = Marginalising(dataclasses.replace(reader), Marginal(), by_token)  # Its reader has written nothing yet.
    assert method.read(QUESTIONS, found) == plain
    twice = method.read(QUESTIONS, [hits * 2 for hits in found])
    assert [answer.answer for answer in twice] == [answer.answer for answer in plain]


def test_rag_token_reads_every_passage_whose_weight_float32_can_tell(reader, monkeypatch):
    read, write = [], marginal.write

    def noted(model, chat, requests, *rest):
        read.extend(request.passage for request in requests)
        return write(model, chat, requests, *rest)

    monkeypatch.setattr(marginal, "write", noted)
    faintest = np.log(np.finfo(np.float32).eps / 150_000)  # Beside the likeliest token of a flat, large vocabulary.
    found = [[Hit(UNITS[0], -40), Hit(UNITS[1], 0), Hit(UNITS[2], faintest)], [Hit(UNITS[3], -40), Hit(UNITS[0], 0)]]
    answers = Marginalising(reader, Marginal(temperature=1), True).read(QUESTIONS[:2], found)
    assert read == UNITS[1:3]
    plain = reader.read(QUESTIONS[:2], [hits[1:2] for hits in found])
    assert [answer.answer for answer in answers] == [answer.answer for answer in plain]
    assert UNITS[3].content in answers[1].evidence.content


@pytest.mark.parametrize("by_token", [True, False])
@pytest.mark.parametrize("temperature", [0.0005, 0.0001])
def test_a_watcher_sees_the_answer_that_is_returned_last(reader, by_token, temperature):
    seen = []
    answers = Marginalising(reader, Marginal(temperature=temperature), by_token).read(
        QUESTIONS[:1], FOUND[:1], seen.append
    )
    assert seen[-1:] == answers


def test_continuations_that_share_a_prompt_score_as_they_do_apart(reader, peer):
    trees = [([5, 6, 7], [[8, 9, 10], [11], [8, 12]]), ([13], [[14, 15]])]
    for (prompt, rests), found in zip(trees, branch_log_likelihoods(reader.model, trees), strict=True):
        np.testing.assert_allclose(found, [of_tokens(peer, prompt, rest).sum() for rest in rests], rtol=1e-4)


def test_continuations_are_scored_with_a_bonus_that_each_spends_apart(reader, peer):
    trees = [([5, 6, 7], [[8, 9, 8, 0], [7], [12, 8, 5]]), ([13], [[14, 0, 15]]), ([5, 6], [[8]])]
    bonuses = [{8: 5.0, 5: 3.0, 7: 2.0}, {0: 6.0, 20: 4.0}, {}]
    scored = branch_log_likelihoods(reader.model, trees, bonuses)
    for (prompt, rests), bonus, found in zip(trees, bonuses, scored, strict=True):
        np.testing.assert_allclose(found, [of_tokens(peer, prompt, rest, bonus).sum() for rest in rests], rtol=1e-4)


def test_a_passage_is_read_once_for_all_methods_unless_the_question_is_watched(reader, monkeypatch):
    rows, generate, shared = [], generation.generate, dataclasses.replace(reader, batch=16)

    def counted(model, prompts, *rest, **options):
        rows.append(len(prompts))
        return generate(model, prompts, *rest, **options)

    def counted_in_slots(model, stop_ids, prompts, *rest):
        rows.extend([len(prompts)] * bool(prompts))
        return generate_all(model, stop_ids, prompts, *rest)

    monkeypatch.setattr(generation, "generate", counted)
    monkeypatch.setattr("ring_jax.comparison.parts.readers.generate_all", counted_in_slots)
    found, by_sequence = [hits[:1] for hits in FOUND], Marginalising(shared, Marginal(), False)
    together = by_sequence.read(QUESTIONS, FOUND), shared.read(QUESTIONS, found)
    assert rows == [6]
    assert by_sequence.read(QUESTIONS[:1], FOUND[:1], lambda _: None) == together[0][:1]
    assert shared.read(QUESTIONS[:1], found[:1], lambda _: None) == together[1][:1]
    assert rows == [6, 3, 1]


@pytest.mark.parametrize("by_token", [True, False])
def test_the_marginal_is_a_sum_over_every_choice_of_passages(by_token):
    rng = np.random.default_rng(0)
    priors, probs = rng.dirichlet(np.ones(3)), rng.uniform(size=(3, 4))
    choices = itertools.product(range(3), repeat=4) if by_token else [(z,) * 4 for z in range(3)]
    total = sum(probs[zs, range(4)].prod() * priors[list(zs[: 4 if by_token else 1])].prod() for zs in choices)
    padded = np.pad(np.log(probs), ((0, 0), (0, 2)))
    found = joint.marginal_log_likelihood(np.log(priors)[None], padded[None], by_token=by_token)
    np.testing.assert_allclose(np.exp(found), total, rtol=1e-5)


def test_the_training_loss_lines_answers_up_under_passages_of_different_lengths(
    reader, peer, streams, encoder, tmp_path
):
    retriever, chat = Retriever(Index.build(tmp_path, UNITS, encoder), 3, Retrieval(), encoder), reader.chat
    settings = Marginal(steps=1, questions=2, temperature=0.05)
    model, stage = joint.joint_stage(reader.model, streams, retriever, settings, by_token=True)
    [batch], _ = stage.batches.draw(model)
    loss, _ = jax.jit(stage.objective.loss, static_argnums=2)(model, jax.tree.map(lambda x: x[0], batch), Routing.BASIC)
    expected = []
    for triple in streams.written_questions().items[:2]:
        [hits], answer = retriever([triple.question]), [*chat.encode(triple.answer), chat.stop_ids[0]]
        priors = torch.tensor([hit.score / 0.05 for hit in hits]).softmax(0).numpy()
        prompts = [chat.prompt(reading_prompt(triple.question, hit.unit)) for hit in hits]
        expected.append(-np.log(priors @ [np.exp(of_tokens(peer, prompt, answer)) for prompt in prompts]).sum())
    np.testing.assert_allclose(loss, np.mean(expected), rtol=1e-4)
