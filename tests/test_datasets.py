"""TFDS and SeqIO, in and out, with the real libraries."""

import importlib
import json

import numpy as np
import pytest

import ring_jax
from ring_jax import RingError
from ring_jax.cli.main import main
from ring_jax.corpus import readers
from ring_jax.corpus.records import Document, Unit
from ring_jax.corpus.store.prepared import Prepared
from ring_jax.corpus.text import markup
from tests import processes, tiny

pytestmark = pytest.mark.slow

DOCUMENTS = [Document(title.lower(), title, text) for title, text in tiny.DOCUMENTS.items()]
TASKS = """
import seqio, tensorflow as tf

def add(name, columns, *steps):
    dataset = lambda split, shuffle_files: tf.data.Dataset.from_tensor_slices(columns)
    source = seqio.FunctionDataSource(dataset, ["train"])
    features = {{key: seqio.Feature(seqio.ByteVocabulary()) for key in columns if key in ("inputs", "targets")}}
    seqio.TaskRegistry.add(name, source, features, steps)

forgetful = lambda dataset, output_features: seqio.preprocessors.tokenize(dataset, output_features, False)
add("towns_a", {{"targets": {texts}[:2], "title": {titles}[:2]}}, seqio.preprocessors.tokenize)
add("towns_b", {{"targets": {texts}[2:], "title": {titles}[2:]}}, forgetful, seqio.preprocessors.append_eos)
add("town_questions", {{"inputs": {questions}, "targets": {answers}}}, seqio.preprocessors.tokenize)
seqio.MixtureRegistry.add("towns", [("towns_b", 9), ("towns_a", 1)])
"""


@pytest.fixture(scope="module")
def tfds():
    module = importlib.import_module("tensorflow_datasets")
    module.core.utils.gcs_utils._is_gcs_disabled = True
    return module


@pytest.fixture(scope="module")
def tasks(tmp_path_factory, tfds):
    folder, (questions, answers, _) = tmp_path_factory.mktemp("tasks"), map(list, zip(*tiny.QUESTIONS, strict=True))
    texts, titles = list(tiny.DOCUMENTS.values()), list(tiny.DOCUMENTS)
    (folder / "town_tasks.py").write_text(
        TASKS.format(texts=texts, titles=titles, questions=questions, answers=answers)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield "?module=town_tasks"


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_a_tfds_dataset_gives_its_documents(tfds, tmp_path, file_format):
    rows = [{"id": one.id, "title": one.title, "text": one.text} for one in DOCUMENTS]
    tfds.dataset_builders.store_as_tfds_dataset(
        name="towns",
        version="1.0.0",
        features=tfds.features.FeaturesDict(dict.fromkeys(("id", "title", "text"), tfds.features.Text())),
        split_datasets={"train": list(enumerate(rows)), "other": [(0, rows[0])]},
        data_dir=tmp_path,
        file_format=file_format,
    )
    name = f"tfds:towns:1.0.0?data_dir={tmp_path}"
    assert set(readers.read_documents(name)) == set(DOCUMENTS)
    assert len(list(readers.read_documents(f"{name}&split=train[:50%]"))) == 2
    assert readers.checksum(name) == readers.checksum(name) != readers.checksum(f"{name}&split=other")
    with pytest.raises(RingError, match="split missing"):
        list(readers.read_documents(f"{name}&split=missing"))


def test_a_mixture_and_a_task_are_prepared_like_files(tasks, tmp_path):
    words = ["--corpus", f"seqio:towns{tasks}", "--questions", f"seqio:town_questions{tasks}", "--out", str(tmp_path)]
    assert main(["prepare", *words]) == 0
    units = [json.loads(line) for line in (tmp_path / "units.jsonl").read_text().splitlines()]
    assert [(unit["title"], unit["content"]) for unit in units] == list(tiny.DOCUMENTS.items())
    data = Prepared(tmp_path)
    aligned = {(one.question, one.answer, data.units[one.unit].title) for one in (*data.train, *data.validation)}
    assert aligned == set(tiny.QUESTIONS)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("seqio:nothing", "module=MODULE"),
        ("seqio:towns?module=town_tasks&split=test", "no split 'test'"),
        ("seqio:towns?module=no_such_module", "no_such_module"),
        ("tfds:towns?folder=x", "data_dir="),
    ],
)
def test_a_wrong_name_is_explained(tasks, name, message):
    with pytest.raises(RingError, match=message):
        list(readers.read_documents(name))


def test_the_three_training_sets_become_tasks(tfds, base_folder, inputs, chat, tmp_path):
    seqio = importlib.import_module("seqio")
    few = "--gin.STEPS=0", "--gin.SFT.steps=1", "--gin.SFT.validations=0", "--gin.CPT.every_view=True"
    assert main(processes.train_words(base_folder, inputs, tmp_path, *few)) == 0
    ring_jax.register_seqio_tasks(tmp_path, "mine")
    names = ring_jax.register_seqio_tasks(tmp_path, "mine")  # As when a notebook's cell runs twice.
    cpt, sft, rl = (
        list(seqio.get_mixture_or_task(name).get_dataset(None, "train", shuffle=False).as_numpy_iterator())
        for name in names
    )
    blocks = [markup.retrieval_block(Unit(*item)) for item in tiny.DOCUMENTS.items()]
    assert sorted(chat.decode([*one["targets"], *one["inputs"]]) for one in cpt) == sorted(blocks * 3)
    np.testing.assert_array_equal(sorted(len(one["inputs"]) > 0 for one in cpt), [False] * 4 + [True] * 8)
    pairs = {(tuple(one["inputs"]), one["targets_pretokenized"].decode()) for one in sft}
    assert {(tuple(chat.prompt(prompt)), "Gladly.") for prompt in tiny.GENERAL} & pairs
    whole = (tuple(chat.prompt(tiny.QUESTIONS[0][0])), markup.LEAD_IN + blocks[0] + markup.answer_block("blue salt"))
    assert whole in pairs
    assert whole in {(tuple(one["inputs"]), one["targets_pretokenized"].decode()) for one in rl}
