"""Start-up: the check of the kernels, with the interpreter in place of a chip, and what is done about a GPU."""

import dataclasses
import functools
import os

import jax
import pytest

from pallas_kernels import dual_causal_attention
from ring_jax import Settings
from ring_jax.model import kernel_check, startup
from ring_jax.model.attention import xla_attention
from ring_jax.model.startup import start
from ring_jax.parallel import cluster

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
    monkeypatch.setattr(kernel_check, "packed_kernel", lambda _: functools.partial(kernel, interpret=True))
    assert start(INTERPRETED, base.architecture).execution.attention == "xla"
    assert fault in capsys.readouterr().err


def test_a_kernel_that_measures_a_window_in_the_row_gives_way(base, capsys, monkeypatch):
    def kernel(*arrays, positions=None, **options):
        return xla_attention(*arrays, **options)

    monkeypatch.setattr(kernel_check, "packed_kernel", lambda _: kernel)
    monkeypatch.setattr(kernel_check, "_EXAMPLES", (50, 60, 60))
    assert start(INTERPRETED, dataclasses.replace(base.architecture, window=9)).execution.attention == "xla"
    assert "windowed output differs" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["interpret", "interpret_gpu"])
def test_a_sound_kernel_is_used_with_a_window(base, attention):
    settings = INTERPRETED.updated({"hardware": {"attention": attention}})
    assert start(settings, dataclasses.replace(base.architecture, window=9)).execution.attention == attention


def test_a_gpus_grouped_product_is_checked_too(base, capsys, monkeypatch):
    monkeypatch.setattr(kernel_check, "_attention_errors", lambda *_: {})
    settings = INTERPRETED.updated({"hardware": {"attention": "interpret_gpu"}})
    assert start(settings, base.architecture).execution.kernels == "gpu"
    kernel_check.kernel_fault.cache_clear()
    monkeypatch.setattr(kernel_check, "grouped_product", lambda x, matrices, groups, interpret: x @ matrices[0])
    assert start(settings, base.architecture).execution.kernels is None
    assert "grouped product differs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("driver", "visible", "warnings"),
    [("echo NVIDIA L4", "0", 1), ("echo NVIDIA L4", "-1", 0), ("echo No devices were found; exit 6", "0", 0)],
)
def test_an_idle_gpu_gets_one_warning(base, capsys, monkeypatch, tmp_path, driver, visible, warnings):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{driver}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    startup._warn_of_an_idle_gpu.cache_clear()
    for _ in range(2):
        start(Settings(), base.architecture)
    assert capsys.readouterr().err.count("This machine has a GPU") == warnings


@pytest.mark.parametrize(("asked", "notes"), [(None, 1), ("xla", 0)])
def test_a_gpu_that_cannot_run_the_kernels_says_so(base, capsys, monkeypatch, asked, notes):
    monkeypatch.setattr(jax, "devices", lambda: [jax.sharding.AbstractDevice("Tesla T4", 1, "gpu")])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    placement = start(Settings.from_dict({"hardware": {"attention": asked}}), base.architecture)
    assert str(placement) == "1 x Tesla T4, float32, xla attention"
    assert capsys.readouterr().err.count("this Tesla T4 runs XLA alone") == notes


def test_a_gpu_gets_flags_that_yield_to_the_users(monkeypatch):
    monkeypatch.setattr(cluster.hardware_utils, "has_visible_nvidia_gpu", lambda: True)
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=4")
    for _ in range(2):
        cluster.join(1)
    assert os.environ["XLA_FLAGS"] == "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=4"
