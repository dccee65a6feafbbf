"""Compile each loss once, into a function over a tile of rows that every kernel calls by its address.

The other kernels are therefore compiled once for all losses, and a user's own loss costs one small compilation.

Numba takes about 1 microsecond longer to dispatch on a named tuple than on a plain one. That matters only to a call
on a single row, which may pass plain tuples and name them inside its kernel.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numba.core.ccallback import CFunc
from numba.np.unsafe.ndarray import to_fixed_tuple

from schuss.backends.cpu import elementary  # noqa: F401 - gives the losses their vectorized exp and log
from schuss.backends.cpu.compilation import compile_callback, compile_kernel, lazy_kernel, register_inline
from schuss.backends.cpu.intrinsics import call_void_function, export_function, view_vector
from schuss.backends.cpu.softmax_kernel import MIN_TILE_ROWS, apply_softmax_to_tile
from schuss.backends.formula_parameters import make_parameter_tuple
from schuss.data.blocks import Array
from schuss.errors import OptionError
from schuss.formulas.loss_base import Loss, get_curvature_function
from schuss.formulas.multinomial import compute_softmax_loss
from schuss.formulas.optimizers import Optimizer

type Pointer = Array
"""A C pointer to float64, which compiled code indexes like a vector."""

_POINTER_TYPE = types.CPointer(types.float64)
_TILE_SIGNATURE = types.void(_POINTER_TYPE, types.intp, types.intp, *[_POINTER_TYPE] * 5)
_DERIVATIVE_SIGNATURE = types.float64(_POINTER_TYPE, *[types.float64] * 4)


class TargetVectors(NamedTuple):
    """A block's transformed vectors, as kernels take them. An empty weight means 1, and an empty offset means 0."""

    target: Array
    weight: Array
    offset: Array


class LossCallback(NamedTuple):
    """The address of a compiled loss, and the values of its parameters."""

    address: int
    parameters: Array


class LossBuffers(NamedTuple):
    """The inputs and outputs of a loss on a tile of rows. All but ``target`` have shape (rows, outputs).

    The multinomial loss stores a row's loss in its first ``value``, and its probabilities in ``curvature``.
    """

    score: Array
    target: Array
    value: Array
    derivative: Array
    curvature: Array


def allocate_loss_buffers(row_count: int, output_count: int) -> LossBuffers:
    """Return zeroed buffers for a tile."""
    shape = row_count, output_count
    return LossBuffers(np.zeros(shape), np.zeros(row_count), np.zeros(shape), np.zeros(shape), np.zeros(shape))


@register_inline
def apply_loss(loss: LossCallback, buffers: LossBuffers, row_count: int) -> None:
    """Store the value, derivative and curvature of the first ``row_count`` rows, from their scores and targets."""
    score, target, value, derivative, curvature = buffers
    arguments = loss.parameters, row_count, score.shape[1], score, target, value, derivative, curvature
    call_void_function(loss.address, arguments)


@lazy_kernel
def _loss_terms_kernel(loss: LossCallback, buffers: LossBuffers) -> None:
    apply_loss(loss, buffers, len(buffers.target))


def compute_loss_terms(loss: Loss, scores: Array, target: Array) -> tuple[Array, Array, Array]:
    """Return the value, derivative and curvature of ``loss``, each in the shape (rows, outputs) of ``scores``."""
    value, derivative, curvature = np.zeros((3, *scores.shape))
    buffers = LossBuffers(np.array(scores, order="C"), np.array(target), value, derivative, curvature)
    _loss_terms_kernel()(make_loss_callback(loss), buffers)
    return value, derivative, curvature


def make_loss_callback(loss: Loss) -> LossCallback:
    """Compile ``loss`` if necessary, and return the argument for `apply_loss`."""
    parameters = loss.get_parameters()
    callback = _compile_multinomial() if loss.is_multinomial else _compile_scalar_loss(type(loss), tuple(parameters))
    # The last 0 is for the placeholder field of a loss without parameters.
    return LossCallback(callback.address, np.array([*parameters.values(), 0.0]))


@functools.cache
def _compile_multinomial() -> CFunc:
    register_inline(compute_softmax_loss)
    register_inline(apply_softmax_to_tile)
    return compile_callback(_apply_multinomial_loss, _TILE_SIGNATURE, "", cache=True)


def _apply_multinomial_loss(
    parameters: Pointer,
    row_count: int,
    output_count: int,
    score: Pointer,
    label: Pointer,
    value: Pointer,
    derivative: Pointer,
    probability: Pointer,
) -> None:
    if row_count >= MIN_TILE_ROWS:
        apply_softmax_to_tile(row_count, output_count, score, label, value, derivative, probability)
        return
    for row in range(row_count):
        start = row * output_count
        value[start] = compute_softmax_loss(
            view_vector(score, start, output_count),
            int(label[row]),
            view_vector(derivative, start, output_count),
            view_vector(probability, start, output_count),
        )


@functools.cache
def _compile_scalar_loss(loss_type: type[Loss], parameter_names: tuple[str, ...]) -> CFunc:
    if loss_type.value is Loss.value or loss_type.slope is Loss.slope:
        raise OptionError(
            f"The loss {loss_type.name} must define value(self, score, target) and slope(self, score, target)."
        )
    try:
        function = _make_tile_function(loss_type, parameter_names)
        return compile_callback(function, _TILE_SIGNATURE, loss_type.name, cache=loss_type.is_built_in())
    except numba.NumbaError as error:
        raise OptionError(
            f"Numba cannot compile the loss {loss_type.name}. Its methods take (self, score, target), and may use only "
            "math, plain functions and the numeric attributes of self."
        ) from error


def _has_signed_targets(loss_type: type[Loss]) -> bool:
    """Return whether the loss's methods take a class as a target of -1 or 1."""
    return loss_type.link in ("logit", "margin")


def _make_tile_function(loss_type: type[Loss], parameter_names: tuple[str, ...]) -> Callable[..., None]:
    """Return a function that applies a scalar loss to a tile: one-vs-rest if there are several outputs."""
    parameter_tuple = make_parameter_tuple(loss_type, parameter_names)
    parameter_count = len(parameter_tuple._fields)
    has_signed_targets = _has_signed_targets(loss_type)
    compute_value = register_inline(loss_type.value)
    compute_derivative = register_inline(loss_type.slope)
    compute_curvature = register_inline(get_curvature_function(loss_type))

    def apply_scalar_loss(
        parameters: Pointer,
        row_count: int,
        output_count: int,
        score: Pointer,
        label: Pointer,
        value: Pointer,
        derivative: Pointer,
        curvature: Pointer,
    ) -> None:
        loss = parameter_tuple(*to_fixed_tuple(view_vector(parameters, 0, parameter_count), parameter_count))
        # The targets are staged in `derivative`: with one more array, LLVM would not vectorize the main loop.
        if output_count == 1:
            for row in range(row_count):
                derivative[row] = 2 * label[row] - 1 if has_signed_targets else label[row]
        else:
            for row in range(row_count):
                for k in range(output_count):
                    derivative[row * output_count + k] = 1.0 if label[row] == k else -1.0
        for index in range(row_count * output_count):
            z = score[index]
            y = derivative[index]
            # Evaluating all three before any store lets LLVM share their common subexpressions.
            terms = compute_value(loss, z, y), compute_derivative(loss, z, y), compute_curvature(loss, z, y)
            value[index], derivative[index], curvature[index] = terms

    return apply_scalar_loss


def get_derivative_address(loss: Loss, optimizer: Optimizer) -> int:
    """Return the address of a function for updates on single rows, which need only the derivative of ``loss``.

    The function takes ``(parameters, score, label, rate, squared_norm)``, and applies `Optimizer.limit_derivative`.
    """
    return int(_compile_derivative(type(loss), tuple(loss.get_parameters()), type(optimizer))())


@functools.cache
def _compile_derivative(
    loss_type: type[Loss], parameter_names: tuple[str, ...], optimizer_type: type[Optimizer]
) -> Callable[[], int]:
    """Return a kernel that returns the address for `get_derivative_address`."""
    parameter_tuple = make_parameter_tuple(loss_type, parameter_names)
    parameter_count = len(parameter_tuple._fields)
    has_signed_targets = _has_signed_targets(loss_type)
    compute_value = register_inline(loss_type.value)
    compute_derivative = register_inline(loss_type.slope)
    limit_derivative = register_inline(optimizer_type.limit_derivative)

    def compute_limited_derivative(
        parameters: Pointer, score: float, label: float, rate: float, squared_norm: float
    ) -> float:
        loss = parameter_tuple(*to_fixed_tuple(view_vector(parameters, 0, parameter_count), parameter_count))
        target = 2 * label - 1 if has_signed_targets else label
        value = compute_value(loss, score, target)
        return limit_derivative(rate, value, compute_derivative(loss, score, target), squared_norm)

    emit_address = export_function(compute_limited_derivative, _DERIVATIVE_SIGNATURE)

    def get_address() -> int:
        return emit_address()

    is_built_in = loss_type.is_built_in() and optimizer_type.is_built_in()
    return compile_kernel(get_address, f"{loss_type.name} {optimizer_type.name}", cache=is_built_in)
