"""A run's three training sets as SeqIO Tasks, for other trainers and for SeqIO's own tools."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from etils import epath

from ring_jax.corpus.readers.datasets import import_extra
from ring_jax.corpus.records import Instruction
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.store.shards import Records, is_written
from ring_jax.data.chat import Chat
from ring_jax.data.examples import Example
from ring_jax.data.streams import Stream, Streams
from ring_jax.model.base import Base
from ring_jax.run.base_model import as_trained
from ring_jax.run.corpora import stores
from ring_jax.run.folder import RunFolder
from ring_jax.settings import Settings
from ring_jax.training import paper_stages


def register_seqio_tasks(run: epath.PathLike, prefix: str = "ring") -> list[str]:
    """Registers PREFIX_cpt, PREFIX_sft and PREFIX_rl, in place of any with those names, and returns the names.

    The split "train" of each is one epoch of that stage's examples in the paper's recipe, in the base model's tokens.
    General requests are among SFT's once the run has reached that stage, since the base model answers them there.
    """
    folder = stores(root := RunFolder.at(run), root.manifest)[0].folder
    settings, stored = Settings.from_dict(folder.manifest.settings), folder.manifest.base
    base = as_trained(Base.find(stored["name"], stored["revision"], weights=False), stored)
    chat = Chat(base)
    streams = Streams(Prepared(folder.prepared), chat, folder.unit_shape, settings.experts.count, settings.seed)
    answered = folder.data / "general"
    general = Records(answered, Instruction) if is_written(answered) else ()
    sft = settings.sft if general else dataclasses.replace(settings.sft, general_ratio=0)

    def dca_view(example: Example) -> dict[str, Any]:
        context = example["is_context"] > 0
        return {"inputs": example["tokens"][context], "targets": example["tokens"][~context]}

    def exchange(example: Example) -> dict[str, Any]:
        start = example["weights"].argmax()
        return {"inputs": [*chat.opening, *example["tokens"][: start + 1]], "targets": example["targets"][start:]}

    questions = streams.questions(settings.rl.probes_per_unit)
    sets = {
        "cpt": (paper_stages.memorising(streams, settings.cpt), dca_view),
        "sft": (paper_stages.searching(streams, general, sft), exchange),
        "rl": (dataclasses.replace(questions, items=questions.items.map(streams.search_example)), exchange),
    }
    for stage, (stream, features) in sets.items():
        _register(f"{prefix}_{stage}", stream, features, chat, base.architecture.vocab)
    return [f"{prefix}_{stage}" for stage in sets]


def _register(name: str, stream: Stream, features: Callable[[Example], dict[str, Any]], chat: Chat, vocab: int) -> None:
    seqio, tf = import_extra("seqio"), import_extra("tensorflow")
    count, names = math.ceil(stream.epoch), ("inputs", "targets")

    def examples() -> Iterator[dict[str, Any]]:
        for index in range(count):
            example = stream.items[index]
            tokens = {name: np.array(ids, np.int32) for name, ids in features(example).items()}
            texts = {f"{name}_pretokenized": chat.decode(ids.tolist()) for name, ids in tokens.items()}
            yield tokens | texts | {"weight": example["weights"].sum()}

    signature = {name: tf.TensorSpec([None], tf.int32) for name in names} | {"weight": tf.TensorSpec([], tf.float32)}
    signature |= {f"{name}_pretokenized": tf.TensorSpec([], tf.string) for name in names}

    def dataset(split: str, shuffle_files: bool, seed: int | None = None) -> Any:
        return tf.data.Dataset.from_generator(examples, output_signature=signature)

    feature = seqio.Feature(seqio.PassThroughVocabulary(vocab, chat.stop_ids[0]), add_eos=False)
    seqio.TaskRegistry.remove(name)
    seqio.TaskRegistry.add(
        name, seqio.FunctionDataSource(dataset, ["train"], {"train": count}), dict.fromkeys(names, feature)
    )
