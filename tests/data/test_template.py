"""Templates and tokenizers in the shapes that published models have, against transformers."""

import dataclasses
import json
import pickle

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import markup
from ring_jax.data.chat import Chat, Turn, portable_template
from ring_jax.model.base import Base
from ring_jax.run.base_model import as_trained, described
from tests import tiny

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
ASSISTANT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
OPENS = TURNS + ASSISTANT.replace("\n", "\n<think>\n") + "\n"
LEAVES_IT_TO_THE_MODEL = TURNS.replace("m.content", "m.content.split('</think>')[-1]") + ASSISTANT
DATED = "<|im_start|>system\n{{ strftime_now('%d %B %Y') }}<|im_end|>\n" + TURNS + ASSISTANT
CLOSED = "assistant\n<think>\n\n</think>\n\n"

SYSTEM_APART = "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}{{ bos_token }}"
SPOKEN = "{% for m in messages if m.role != 'system' %}"
GEMMA = (
    f"{SYSTEM_APART}{SPOKEN}"
    "<start_of_turn>{{ m.role | replace('assistant', 'model') + '\n' + (system if loop.first else '') + m.content }}"
    "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
MISTRAL = (
    f"{SYSTEM_APART}{SPOKEN}"
    "{% if m.role == 'user' %}[INST] {{ (system if loop.last else '') + m.content }}[/INST]"
    "{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
)
PHI = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"
)
FAMILIES = {
    "gemma": (GEMMA, ["<end_of_turn>", "<start_of_turn>", "\n", "\n\n"], None),
    "mistral": (MISTRAL, ["</s>", "[INST]", "[/INST]"], "first"),
    "mistral, tight": (MISTRAL.replace("[INST] ", "[INST]"), ["</s>", "[INST]", "[/INST]"], "first"),
    "mistral, no markers": (MISTRAL, ["</s>"], "first"),
    "phi": (PHI, ["<|end|>", "<|user|>", "<|assistant|>", "<|system|>"], "each"),
}
HISTORY = Turn("system", "Be kind."), Turn("user", "One?"), Turn("assistant", "Two.")


def with_template(folder, template, **config):
    tiny.write_base(folder, layers=1)
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template, "eos_token": "<|im_end|>"} | config)
    )
    return Base.find(folder)


def sentencepiece(folder, template, markers, space):
    """`space` says which texts get one before them. The first marker ends a turn."""
    pieces = ["<s>", "</s>", "▁", "▁A", "▁<", *(f"<0x{byte:02X}>" for byte in range(256)), "A", "<"]
    model = models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "A"), ("▁", "<")], byte_fallback=True)
    tokenizer, steps = Tokenizer(model), [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * bool(space))
    if space == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁")] * bool(space) + [normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    for text in ("<s>", "</s>", *markers):
        tokenizer.add_tokens([AddedToken(text, rstrip="|" in text, normalized=False, special=not text.isspace())])
    base = with_template(folder, template, bos_token="<s>", eos_token="</s>")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokenizer.token_to_id(markers[0])]}))
    return base, tokenizer.token_to_id(markers[0])


def theirs(base, template, *turns):
    special = {key: text for key, text in base.json("tokenizer_config.json").items() if key.endswith("_token")}
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_file=str(base.folder / "tokenizer.json"), **special)
    messages = [turn._asdict() for turn in turns]
    return oracle.apply_chat_template(messages, chat_template=template, add_generation_prompt=True, return_dict=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sentencepiece_family_is_asked_as_transformers_asks_it(tmp_path, family):
    base, end = sentencepiece(tmp_path, *FAMILIES[family])
    chat, template, asked = Chat(base), FAMILIES[family][0], Turn("user", "A 两?")
    assert chat.prompt(asked.content) == theirs(base, template, asked)
    assert chat.conversation(HISTORY, asked.content, 999) == theirs(base, template, *HISTORY, asked)
    assert chat.stop_ids[0] == end and chat.opening
    parts = [markup.LEAD_IN, markup.retrieval_block(Unit("A", "b")), markup.answer_block("A"), "\nA"]
    assert [token for part in chat.encode_all(parts) for token in part] == chat.encode("".join(parts))
    assert chat.decode(chat.encode("".join(parts))) == "".join(parts)


def test_a_template_that_refuses_a_system_turn_keeps_its_text_and_the_conversation(tmp_path):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + tiny.TEMPLATE
    base = with_template(tmp_path, template)
    expected = theirs(base, template, Turn("user", "Be kind.\n\nOne?"), HISTORY[2], Turn("user", "Three?"))
    assert Chat(base).conversation(HISTORY, "Three?", 999) == expected


@pytest.mark.parametrize(
    ("template", "holds"),
    [(OPENS, CLOSED), (LEAVES_IT_TO_THE_MODEL, CLOSED), (DATED, "26 July 2024"), (None, "Question: Why?\nResponse:")],
    ids=["opens a think block", "leaves it to the model", "dated", "none"],
)
def test_a_mended_prompt_is_the_same_here_and_in_an_export(tmp_path, template, holds):
    base, asked = with_template(tmp_path, template), Turn("user", "Why?")
    chat, portable = Chat(base), portable_template(base)
    assert holds in chat.decode(chat.prompt("Why?")) and holds in chat.decode(chat.conversation(HISTORY, "Why?", 999))
    assert chat.prompt("Why?") == theirs(base, portable, asked)
    assert chat.conversation(HISTORY, "Why?", 999) == theirs(base, portable, *HISTORY, asked)


@pytest.mark.parametrize(
    ("template", "written", "shown"),
    [
        (tiny.TEMPLATE, "\n<think>Hm, salt?</think>\n\nBees.", "Bees."),
        (tiny.TEMPLATE, "<think>Hm, sal", ""),
        (tiny.TEMPLATE, "It ends with </think>.\nQuestion: none.", "It ends with </think>.\nQuestion: none."),
        (OPENS, "Hm, salt?\n</think>\n\nBees.", "Bees."),
        (OPENS, "Bees.", "Bees."),
        (None, " Bees.\nQuiet ones.\nQuestion: Why?", "Bees.\nQuiet ones."),
        (None, " Bees.\n\nWhy?", "Bees."),
    ],
)
def test_neither_a_reply_nor_its_stream_has_reasoning_or_the_next_question(tmp_path, template, written, shown):
    chat = Chat(with_template(tmp_path, template))
    tokens = chat.encode(written)
    assert chat.reply(tokens) == shown
    assert all(shown.startswith(chat.reply(tokens[:n], finished=False)) for n in range(len(tokens) + 1))


def test_think_tags_that_are_special_tokens_are_still_seen(tmp_path):
    base, _ = sentencepiece(tmp_path, MISTRAL, ["</s>", "<think>", "</think>"], "first")
    written = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("<think>Hm</think>Bees.</s>").ids
    assert Chat(base).reply(written) == "Bees."


def test_a_model_that_does_not_stop_at_its_templates_marker_is_asked_in_plain_text(tmp_path):
    """Here `<|im_start|>` stands for the end of a text, which is all that a pretrained Qwen stops at."""
    base = with_template(
        tmp_path, "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}", eos_token="<|im_start|>"
    )
    chat = Chat(base)
    assert chat.stop_ids == (0,) and chat.template.unlearned == "<|im_end|>"
    assert chat.prompt("Why?") == [0, *chat.encode("Question: Why?\nResponse:")]
    assert chat.has_ended(chat.encode(" So.\nQuestion:")) and not chat.has_ended(chat.encode(" So.\nQuest"))
    assert Chat(dataclasses.replace(base, unmended=True)).stop_ids == (1, 0)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 1]}))
    assert Chat(base).stop_ids == (1, 0) and not Chat(base).template.stop_texts


def test_a_released_run_and_its_branches_keep_their_prompts_but_the_base_model_does_not_reason(tmp_path):
    found = with_template(tmp_path, OPENS)
    released = as_trained(found, {"name": found.name, "unmended": True})
    assert as_trained(found, described(released)) == released != as_trained(found, described(found))
    chat, asked = pickle.loads(pickle.dumps(Chat(released))), Turn("user", "Why?")
    assert chat.prompt("Why?") == theirs(found, OPENS, asked) == theirs(found, portable_template(released), asked)
    assert chat.decode(chat.conversation((), "Why?", 999)).endswith(CLOSED)
    assert chat.left_thinking(chat.encode("Hm")) and not Chat(found).left_thinking(chat.encode("Hm"))
