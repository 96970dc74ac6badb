import dataclasses
import types

import jax
import pytest

from ring_jax import RingError, Settings, recipes
from ring_jax.cli import arguments
from ring_jax.recipes import paper, sizes
from ring_jax.settings.bindings import configure


def test_the_papers_settings_are_pinned():
    paper = configure(["runs/paper.gin"]).to_dict()
    pinned = {
        "experts": {"count": 1, "layer_share": 1, "routed": True},
        "data": {"sentences_per_unit": 3, "max_unit_length": 256, "split": "document", "held_out_documents": 0.1},
        "cpt": {
            "trains": ["memory_up", "memory_down"],
            "learning_rate": 2e-5,
            "epochs": 8,
            "length": 4096,
            "views": [[1, 1], [0.5, 0.3], [0.25, 0.1]],
            "every_view": True,
            "by_length": False,
            "documents": True,
            "sealed": True,
        },
        "sft": {
            "trains": ["router", "search_gate"],
            "learning_rate": 2e-5,
            "router_learning_rate": 2e-5,
            "epochs": 4,
            "length": 4096,
            "general_ratio": 1,
            "probes_per_unit": 0,
            "question_openings": 0,
            "decision_weight": 1,
            "basic_questions": False,
            "router_margin": 0,
            "decision_margin": 0,
        },
        "rl": {
            "trains": ["router", "search_gate"],
            "learning_rate": 1e-6,
            "router_learning_rate": 1e-6,
            "steps": 4000,
            "minibatches": 4,
            "draws": 1,
            "min_spread": 0,
            "hold_route": False,
            "clip_low": 3e-4,
            "clip_high": 4e-4,
            "rewards": {
                "format": 0.1,
                "answer": 1,
                "search": 1,
                "title": 0.8,
                "content": 0.8,
                "exact": 1,
                "holds": 0.4,
            },
        },
        "search": {"single_pass": True, "hold_route": False},
    }
    assert {section: {name: paper[section][name] for name in values} for section, values in pinned.items()} == pinned


def test_the_three_flag_forms_apply_in_order(tmp_path):
    (tmp_path / "mine.gin").write_text("include 'runs/smoke.gin'\nRATE = 0.5\nCPT.learning_rate = %RATE\n")
    flags = ["--gin_file", str(tmp_path / "mine.gin"), "--gin_param", "STEPS = 7", "--gin.SFT.steps=9"]
    flags += ["--gin.RATE=0.25", "--gin.MESH={'fsdp': 2}", "--gin.judge/Endpoint.url=http://127.0.0.1:1/v1"]
    parsed = arguments.parse(["train", "--out", "x", *flags, "--gin.judge/Endpoint.model=a b"])
    for _ in range(2):  # As a notebook cell that is run twice.
        settings = configure(parsed.gin_files, parsed.gin_params)
        assert (settings.cpt.steps, settings.sft.steps, settings.cpt.learning_rate) == (7, 9, 0.25)
        assert (settings.hardware.mesh, settings.judge.model) == ({"fsdp": 2}, "a b")
    assert configure() == Settings()
    assert Settings.from_dict(settings.to_dict()) == settings


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("CTP.epochs = 1", "there is no CTP"),
        ("techer/Endpoint.url = 'x'", "there is no techer/Endpoint"),
        ("STEP = 1", "Nothing uses the macro STEP"),
        ("CPT.steps = %N", "%N has no value"),
        ("CPT.steps = 'many'", "CPT.steps must be of type int"),
        ("CPT.steps = True", "CPT.steps must be of type int"),
        ("Search.treshold = 1", "Did you mean threshold"),
        ("Search.quote = 'false'", "Write True or False"),
        ("Teacher.kind = 'oracle'", "Teacher.kind must be"),
        ("CPT.steps = -1", "must not be negative"),
        ("CPT.steps = [", "not valid gin"),
        ("CPT.trains = ['embedding']", "must name some of"),
        ("judge/Endpoint.model = 'x'", "Endpoint.url must be set"),
        ("import os", "need no imports"),
    ],
)
def test_a_mistyped_binding_fails_at_once(binding, message):
    with pytest.raises(RingError, match=message):
        configure(gin_params=[binding])


def shaped(settings, arch, size, shards, attention="xla"):
    mesh = jax.sharding.AbstractMesh((1, shards, 1, 1), ("data", "fsdp", "expert", "tensor"))
    return paper.with_shapes(settings, arch, size, types.SimpleNamespace(mesh=mesh, attention=attention))


def test_defaults_follow_the_corpus_the_model_and_the_devices(base):
    narrow, wide = (dataclasses.replace(base.architecture, embed=embed) for embed in (576, 4096))
    small = shaped(Settings(), narrow, sizes.CorpusSize(4000, 250, 20), shards=1)
    large = shaped(Settings(), wide, sizes.CorpusSize(342_000_000, 270, 1), shards=48)
    assert small.cpt.rows * small.cpt.length == 512
    assert large.cpt.rows * large.cpt.length >= 2**19
    assert large.cpt.rows % 48 == large.rl.rows % 48 == large.rl.rows % large.rl.group == 0
    assert large.cpt.learning_rate < small.cpt.learning_rate / 4
    slow = configure(gin_params=["SFT.learning_rate = 1e-6"])
    assert shaped(slow, narrow, sizes.CorpusSize(4000, 250, 20), 1).sft.router_learning_rate < 1e-4
    with pytest.raises(RingError, match="cannot hold the longest unit"):
        shaped(configure(gin_params=["CPT.length = 64"]), narrow, sizes.CorpusSize(4000, 250, 20), 1)


@pytest.mark.parametrize(
    ("attention", "longest_block", "shape"),
    [("pallas", 250, (2, 2048)), ("xla", 250, (8, 512)), ("xla", 600, (4, 1024))],
)
def test_rows_grow_with_the_corpus_only_under_the_kernel(base, attention, longest_block, shape):
    size = sizes.CorpusSize(64 * 4096, longest_block, 20)
    filled = shaped(Settings(), base.architecture, size, 1, attention)
    assert (filled.cpt.rows, filled.cpt.length) == (filled.sft.rows, filled.sft.length) == shape


def test_a_bound_number_of_rows_gives_the_same_batch_on_any_hardware(base):
    smoke, size = configure(["runs/smoke.gin"]), sizes.CorpusSize(64 * 4096, 250, 20)
    on_cpu, on_tpu = (shaped(smoke, base.architecture, size, 1, one) for one in ("xla", "pallas"))
    assert on_cpu == on_tpu


@pytest.mark.parametrize(("width", "expected"), [(64, (False, 0, 0)), (576, (True, 8, 4))])
def test_only_a_wide_enough_model_gets_cautious_routers(base, width, expected):
    arch = dataclasses.replace(base.architecture, embed=width)
    sft = shaped(Settings(), arch, sizes.CorpusSize(4000, 100, 20), 1).sft
    assert (sft.basic_questions, sft.router_margin, sft.decision_margin) == expected


@pytest.mark.parametrize(
    ("files", "binding", "message"),
    [
        ([], "SFT.learning_rate = 0.1", "SFT.learning_rate belongs to the paper recipe"),
        ([], "Search.single_pass = True", "Search.single_pass belongs to the paper recipe"),
        (["ablations/causal_only.gin"], "Addressing.piece_tokens = 4", "piece_tokens belongs to the default recipe"),
        (["runs/paper.gin"], "Reading.epochs = 1", "Reading.epochs belongs to the default recipe"),
        ([], "Addressing.enabled = False", "Choose a recipe"),
    ],
)
def test_a_binding_of_the_other_recipe_is_an_error(files, binding, message):
    recipes.check(configure(files, ["CPT.epochs = 3", "SFT.steps = 5", "RL.steps = 2"]))
    with pytest.raises(RingError, match=message):
        recipes.check(configure(files, [binding]))
