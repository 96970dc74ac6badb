"""`ring prime` on the bundled lessons, and the primer that the package ships."""

import pytest

import ring_jax
from ring_jax.answering.readers import Case, reader_of
from ring_jax.bundled import DEMO_BASE
from ring_jax.corpus.records import Unit
from ring_jax.data.chat import Chat
from ring_jax.data.responses import Context
from ring_jax.model.base import Base
from ring_jax.model.weights import load_decoder
from ring_jax.priming.making import SHIPPED
from ring_jax.run.primer import Primer
from ring_jax.settings.answering import Search
from ring_jax.settings.experts import Experts
from tests import tiny

pytestmark = pytest.mark.slow


def test_rl_can_be_added_to_a_primer_later_and_other_settings_are_refused(base_folder, inputs, tmp_path, capsys):
    def prime(*params, **options):
        few = ["Priming.steps = 2", "Priming.rl_steps = 2", "Reading.rl_questions = 2", "Reading.group = 4"]
        few += ["Reading.passages = 0", "Addressing.embedder = None", *params]
        lessons = {name: inputs[name] for name in ("corpus", "questions")}
        return ring_jax.prime(base_folder, tmp_path, **lessons, gin_params=few, **options)

    supervised, reinforced = prime(stages="sft"), prime()
    assert "Already finished: SFT" in capsys.readouterr().err
    assert supervised.digest != reinforced.digest == Primer.load(tmp_path).digest
    with pytest.raises(ring_jax.RingError, match="holds another primer"):
        prime("Priming.rank = 2")


def test_the_shipped_primer_answers_what_a_passage_gives_and_declines_what_it_lacks():
    base = Base.find(DEMO_BASE)
    model = load_decoder(base, Experts(layer_share=0.1, gated=False), tiny.on())
    reader = reader_of(model, Chat(base), Primer.load(SHIPPED).require_for(base).adapter(model))
    passage = Context((Unit("Vellmarsh", "Vellmarsh rests on ninety cedar rafts in the Orrin Delta. It farms rice."),))
    with tiny.optimised():
        asked = "Where does Vellmarsh lie?", "Who is the mayor of Vellmarsh?"
        judged = reader.judge([Case(passage, question) for question in asked])
        [answer] = judged.write([0], Search())
    assert "Orrin Delta" in answer.text and "rice" not in answer.text
    assert judged.log_odds[0] > 0 > judged.log_odds[1] + 1
