"""The check of the kernel at start-up, with the interpreter in place of a chip."""

import jax
import pytest

from pallas_kernels import dual_causal_attention
from ring_jax import Settings
from ring_jax.model import kernel_check
from ring_jax.placement.startup import start

INTERPRETED = Settings.from_dict({"hardware": {"attention": "interpret", "dtype": "bfloat16"}})


def ignores_the_prefix(*arrays, shared_prefix, **options):
    return dual_causal_attention(*arrays, **options)


def has_no_gradient_for_values(q, k, v, *rest, **options):
    return dual_causal_attention(q, k, jax.lax.stop_gradient(v), *rest, **options)


def crashes(*_, **__):
    raise RuntimeError("Mosaic failed")


@pytest.fixture(autouse=True)
def _checked_afresh():
    yield
    kernel_check.kernel_fault.cache_clear()


def test_a_sound_kernel_is_used(base, capsys):
    assert start(INTERPRETED, base.architecture).execution.attention == "interpret"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [(ignores_the_prefix, "output differs"), (has_no_gradient_for_values, "dv differs"), (crashes, "Mosaic failed")],
)
def test_a_faulty_kernel_gives_way_to_xla_with_a_warning(base, capsys, monkeypatch, kernel, fault):
    monkeypatch.setattr(kernel_check, "packed_kernel", kernel)
    assert start(INTERPRETED, base.architecture).execution.attention == "xla"
    assert fault in capsys.readouterr().err
