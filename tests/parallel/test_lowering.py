"""Every program of both recipes, lowered for TPU and for CUDA on a sharded mesh. It needs no chip and no compiler.

Lowering turns the kernels into Mosaic and Triton, which refuse operations and shapes that they do not support.
"""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import dual_causal_attention
from ring_jax.commands.plan.ahead_of_time import head_program, update_program
from ring_jax.data.batch import Layout
from ring_jax.decode import beams, passages, sampler
from ring_jax.decode.prefill import Prompts
from ring_jax.decode.stops import Endings
from ring_jax.model.adapter import Adapter
from ring_jax.model.address_table import AddressTable
from ring_jax.model.experts import Routing
from ring_jax.model.query_encoder import QueryEncoder
from ring_jax.model.weights import abstract_decoder
from ring_jax.parallel.devices import absent, place
from ring_jax.parallel.gpus import Cards
from ring_jax.parallel.sharding import sharding
from ring_jax.parallel.tpus import Slice
from ring_jax.settings import Settings
from ring_jax.settings.default_recipe import Addressing
from ring_jax.settings.experts import Experts
from ring_jax.settings.hardware import Hardware
from ring_jax.settings.training import CPT, RL, SFT
from ring_jax.training import margins, memorising, paper_stages
from ring_jax.training.searching import Searches

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")]

TARGETS = {"tpu": Slice.named("v5e-8"), "cuda": Cards.named("h100-8")}
TRITON = "__gpu$xla.gpu.triton"
MESH = {"fsdp": 2, "expert": 2, "tensor": 2}
RATES = {"steps": 10, "learning_rate": 1e-3, "router_learning_rate": 1e-3}
ROWS, PROMPT = 8, 32


@dataclasses.dataclass
class Rig:
    platform: str
    arch: object
    sizes: dict

    @functools.cached_property
    def execution(self):
        devices = absent(TARGETS[self.platform])[: np.prod([1, *self.sizes.values()])]
        return place(Hardware(self.sizes, remat=self.platform == "tpu"), Experts(), devices).execution

    def model(self, experts, addressed=False):
        model = abstract_decoder(self.arch, Experts(experts, 0.6, gated=not addressed), self.execution)
        model.address_table = AddressTable(200, 300, 128, self.execution.mesh) if addressed else None
        return model

    def rows(self, dtype, *rest):
        axes = ("batch", *[None] * len(rest))
        return jax.ShapeDtypeStruct((ROWS, *rest), dtype, sharding=sharding(self.execution.mesh, (ROWS, *rest), axes))

    @property
    def prompts(self):
        return Prompts(self.rows(np.int32, PROMPT), self.rows(bool, PROMPT))

    def lowered(self, function, arguments):
        """The text of the module."""
        unstable = [jax.export.DisabledSafetyCheck.custom_call(TRITON)]
        with jax.sharding.use_abstract_mesh(self.execution.mesh):
            exported = jax.export.export(function, platforms=[self.platform], disabled_checks=unstable)(*arguments)
        assert exported.nr_devices == self.execution.mesh.size
        return exported.mlir_module()

    def kernels(self, text):
        return text.count(f"custom_call @{'tpu_custom_call' if self.platform == 'tpu' else TRITON}(")

    def assert_experts_skip_work(self, text):
        assert ("ragged_dot" in text, 'name = "grouped_product' in text) == (
            self.platform == "tpu",
            self.platform == "cuda",
        )


@pytest.fixture(params=TARGETS)
def rig(request, base):
    return Rig(request.param, dataclasses.replace(base.architecture, embed=256, head_dim=128, qk_norm=True), MESH)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_kernel_and_its_gradient(rig, dtype):
    def loss(*arrays):
        options = {"sealed": dtype == "bfloat16", "shared_prefix": 7, "platform": rig.execution.kernels}
        if dtype == "bfloat16":
            options |= {"window": arrays[3].max(), "positions": arrays[3].cumsum(1)}
        return dual_causal_attention(*arrays, **options).sum()

    rig = dataclasses.replace(rig, sizes={})
    q, kv = rig.rows(jnp.dtype(dtype), 333, 6, 80), rig.rows(jnp.dtype(dtype), 333, 2, 80)
    text = rig.lowered(jax.jit(jax.grad(loss, (0, 1, 2))), (q, kv, kv, rig.rows(np.int32, 333), rig.rows(bool, 333)))
    assert rig.kernels(text) == {"tpu": 2, "cuda": 3}[rig.platform]


@pytest.mark.parametrize(
    ("stage", "experts", "addressed"),
    [(CPT, 4, True), (CPT, 2, False), (SFT, 2, False), (RL, 1, False)],
    ids=["addressed cpt", "cpt", "sft", "rl"],
)
def test_a_step_through_the_decoder(rig, stage, experts, addressed):
    if stage is SFT:  # As Gemma is, with a window that the scan over layers passes to the kernel.
        gemma = {"head_dim": 256, "activation": "gelu_pytorch_tanh", "post_norms": True, "norms_add_one": True}
        rig.arch = dataclasses.replace(rig.arch, window=512, local_layers=(0, 1), local_rope=rig.arch.rope, **gemma)
    layout = Layout(16, 768, rig.execution.mesh, 1536, opening=(1, 2, 3), addressed=addressed)
    own = stage(**RATES)
    goal = memorising.objective(own, Addressing()) if addressed else paper_stages.objective(own)
    text = rig.lowered(*update_program(rig.model(experts, addressed), own, layout, goal))
    assert "dual_causal_attention_" in text
    assert not re.search(r"768x768x|x1536x768x", text), "A row's scores are held in memory."
    rig.assert_experts_skip_work(text)


@pytest.mark.parametrize("stage", [SFT, RL])
def test_a_step_of_the_search_and_the_adapter(rig, stage):
    assert "dot_general" in rig.lowered(*head_program(rig.model(2, True), stage(**RATES), Settings(), 64, 40))


def test_the_check_of_pieces(rig):
    batch = Layout(8, 256, rig.execution.mesh, 512, opening=(1,), addressed=True).abstract()
    check = margins._margins
    rig.assert_experts_skip_work(rig.lowered(check, (rig.model(4, True), batch)))


def test_making_a_query(rig):
    mesh, model = rig.execution.mesh, rig.model(2, True)
    encoder = QueryEncoder.abstract(rig.arch, 64, mesh)
    tokens = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), Searches.abstract(8, 8, 64, mesh).given)
    query = jax.jit(lambda model, encoder, tokens: encoder(model, encoder.blocks(model), tokens, 8))
    assert "dot_general" in rig.lowered(query, (model, encoder, tokens))


def sampled(rig, experts, rules, **more):
    def sample(model, rows):
        model = model.for_decoding()
        return sampler.advance(model, sampler.start(model, rows, rules), rules, np.int32(4)).output

    rows = sampler.Rows(rig.prompts, rig.rows(np.int32, 2 * PROMPT), rig.rows(np.int32), **more)
    return rig.lowered(jax.jit(sample), (rig.model(experts), rows))


def test_reciting(rig):
    cues = {"allowed": rig.rows(bool, rig.arch.vocab), "address": rig.rows(np.float32, rig.arch.embed)}
    rig.assert_experts_skip_work(sampled(rig, 4, sampler.Rules.of([], routing=Routing.RECITE), **cues))


def test_the_sampler(rig):
    rig.assert_experts_skip_work(sampled(rig, 2, sampler.Rules.of([1], [2, 3], temperature=0.6)))


def test_one_gpu_decodes_with_no_copy_of_a_layers_experts(base):
    text = sampled(Rig("cuda", base.architecture, {}), 3, sampler.Rules.of([1]))
    assert "tensor<6x64x256xbf16>" in text  # Both layers' experts, as a kernel is given them.
    assert not re.search(r"tensor<(1x)?3x64x256x", text)


def test_reading_passages_and_judging_them(rig):
    def judged(model, adapter, table, places, lengths, prompts):
        prefix = passages._encode(model.for_decoding(), table, places, lengths, 256)
        return passages.ask(model.adapted(adapter).for_decoding(), prefix, prompts, np.arange(5), 32)[1]

    given = rig.rows(np.int32, 3, 256), rig.rows(np.int32, 2), rig.rows(np.int32), rig.prompts
    arguments = rig.model(2, True), Adapter(rig.arch, 8, rig.execution.mesh), *given
    assert "dot_general" in rig.lowered(jax.jit(judged), arguments)


def test_the_beam_search(rig):
    endings = Endings.of(["a"] * rig.arch.vocab, {"ab": 2})

    def search(model, asked, bare):
        return beams._search(model.for_decoding(), asked, bare, np.int32(3), endings, width=4, steps=6).tokens

    rig.assert_experts_skip_work(rig.lowered(jax.jit(search), (rig.model(2), rig.prompts, rig.prompts)))
