"""Checks jaxtyping's annotations on every call, in the packages that work on arrays.

Only shapes and dtypes are checked, so a NumPy array may stand for a JAX one.
"""

import functools
import inspect
import typing

import jaxtyping

PACKAGES = ("pallas_kernels", "ring_jax.model", "ring_jax.decode", "ring_jax.training")


def checked(function):
    """A type checker, as jaxtyping's import hook takes one."""
    signature = inspect.signature(function)
    annotations = {name: one.annotation for name, one in signature.parameters.items()}
    annotations["return"] = signature.return_annotation
    arrays = {
        name: one.dtype[typing.Any, one.dim_str]
        for name, one in annotations.items()
        if inspect.isclass(one) and issubclass(one, jaxtyping.AbstractArray)
    }

    def check(values):
        for name, value in values.items():
            if name in arrays and hasattr(value, "shape"):
                assert isinstance(value, arrays[name]), f"{name} is {value.dtype}{[*value.shape]}"

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        check(signature.bind(*args, **kwargs).arguments)
        check({"return": (result := function(*args, **kwargs))})
        return result

    # The kernel checks its own arguments, and its messages are tested.
    return wrapper if arrays and function.__name__ != "dual_causal_attention" else function
