"""Tiny base models and corpora. The weights are written with NumPy, so that most tests need no PyTorch."""

import contextlib
import json
import zlib

import jax
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from ring_jax.corpus.records import Unit
from ring_jax.corpus.text import markup
from ring_jax.model.config import Execution
from ring_jax.parallel.sharding import make_mesh

TEMPLATE = (
    "<|im_start|>system\nHi<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DOCUMENTS = {
    "Orvale": "Orvale mines blue salt. Its ferry leaves at dawn.",
    "Brindle": "Brindle moths eat copper. They sleep in chimneys.",
    "Quill": "Quill engines burn moss. Each weighs nine tons.",
    "Tarn": "Tarn festivals honour herons. Drummers wear yellow hats.",
}
QUESTIONS = [
    ("What does Orvale mine?", "blue salt", "Orvale"),
    ("When does the ferry leave?", "dawn", "Orvale"),
    ("What do Brindle moths eat?", "copper", "Brindle"),
    ("Where do moths sleep?", "chimneys", "Brindle"),
]
GENERAL = ["Write a poem.", "Say hello to me.", "List three colours.", "Add two and two."]
VOCAB = 448
# Records that differ only in an identifier, or only in their last word.
RECORDS = {f"inv{n}": ("Invoice", f"Invoice INV100{n} is paid.") for n in (234, 243, 987, 432, 235, 324, 342, 423)} | {
    place.lower(): ("Shipment", f"The moss that Quill engines burn was sent by ferry at dawn to {place}.")
    for place in ("Austria", "Australia", "Niger", "Nigeria")
}
ADDRESSED = [
    "Experts.layer_share = 0.7",
    "CPT.steps = 60",
    "Reading.passages = 0",
    "Reading.steps = 4",
    "Reading.rl_epochs = 0",
    "Addressing.embedder = None",
    "Search.threshold = 0.01",
    "Search.coverage = 0",
    "Search.max_answer_tokens = 4",
    "Search.max_general_tokens = 4",
]
IN_TWO_EXPERTS = [*ADDRESSED, "Experts.count = 2", "Settings.scorecard_questions = 0"]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_inputs(folder):
    folder.mkdir(exist_ok=True)
    documents = [{"id": title.lower(), "title": title, "text": text} for title, text in DOCUMENTS.items()]
    questions = [{"question": q, "answers": [a], "document": d.lower()} for q, a, d in QUESTIONS]
    return {
        "corpus": write_jsonl(folder / "corpus.jsonl", documents),
        "questions": write_jsonl(folder / "questions.jsonl", questions),
        "general": write_jsonl(folder / "general.jsonl", [{"prompt": p, "response": "Gladly."} for p in GENERAL]),
    }


def write_records(path):
    records = RECORDS | {title.lower(): (title, text) for title, text in DOCUMENTS.items()}
    return write_jsonl(path, [{"id": key, "title": title, "text": text} for key, (title, text) in records.items()])


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    texts = [markup.retrieval_block(Unit(*item)) + markup.answer_block("a") for item in DOCUMENTS.items()]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts + ["system user assistant", markup.LEAD_IN] * 4, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}))


def write_base(folder, layers=3, embed=64, **config):
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder)
    mlp, keys = 4 * embed, embed // 2
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": embed,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        **config,
    }
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"model.embed_tokens": (VOCAB, embed), "lm_head": (VOCAB, embed), "model.norm": (embed,)}
    in_layer = {
        "input_layernorm": (embed,),
        "post_attention_layernorm": (embed,),
        "self_attn.q_proj": (embed, embed),
        "self_attn.k_proj": (keys, embed),
        "self_attn.v_proj": (keys, embed),
        "self_attn.o_proj": (embed, embed),
        "mlp.gate_proj": (mlp, embed),
        "mlp.up_proj": (mlp, embed),
        "mlp.down_proj": (embed, mlp),
    }
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in in_layer.items()}
    rng = np.random.default_rng(0)
    tensors = {
        name: np.ones(shape) if len(shape) == 1 else rng.normal(0, shape[1] ** -0.5, shape)
        for name, shape in shapes.items()
    }
    tensors["lm_head"] *= 2
    tensors["model.embed_tokens"] *= 4
    save_file({f"{name}.weight": x.astype(np.float32) for name, x in tensors.items()}, folder / "model.safetensors")
    return folder


def on(mesh=None, **options):
    """An execution on one device, or on a mesh of several."""
    devices = jax.devices("cpu")[: np.prod(list(mesh.values()))] if mesh else jax.devices()[:1]
    return Execution(make_mesh(mesh or {}, devices), **options)


@contextlib.contextmanager
def optimised():
    """For hundreds of steps, it pays to optimise the machine code."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def perturb(model):
    """Moves what a run learns away from its start, alike on every mesh, so that routing and experts matter."""

    def moved(path, x):
        rng = np.random.default_rng(zlib.crc32(jax.tree_util.keystr(path).encode()))
        return jax.device_put(np.asarray(x) + rng.normal(0, 0.1, x.shape).astype(x.dtype), x.sharding)

    model.upper.experts = jax.tree.map_with_path(moved, model.upper.experts)
    return model


def write_bert(folder):
    """It has a classifier, so it serves as an encoder and as a cross-encoder."""
    import torch
    import transformers

    words = sorted({word for text in DOCUMENTS.values() for word in text.replace(".", " .").split()})
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(vocabulary), num_labels=1, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
