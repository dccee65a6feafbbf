"""Compile an optimizer's update, from `schuss.formulas.update`, into a callback over a range of parameters."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils, ir
from numba.core.base import BaseContext
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typing import Context, Signature
from numba.core.untyped_passes import IRProcessing
from numba.np.unsafe.ndarray import to_fixed_tuple

from schuss.backends.cpu.compilation import JIT_OPTIONS, compile_callback, register_inline
from schuss.backends.cpu.intrinsics import Definition, Values, call_void_function, define_intrinsic, view_vector
from schuss.backends.cpu.loss_kernels import Pointer
from schuss.backends.formula_parameters import make_parameter_tuple
from schuss.backends.queries import UpdateConfig
from schuss.data.blocks import Array
from schuss.formulas.optimizers import SVRG, Optimizer
from schuss.formulas.update import FeatureTerms, StepTerms, make_update_function

# The entries of `UpdateCallback.constants`. The optimizer's parameters follow.
ALPHA = 0
WEIGHT_DECAY = 1
CONSTANT_COUNT = 2

# The entries of a thread's ``step_terms``. The callback computes the corrections when it first sees a step.
STEP = 0
RATE = 1
GRADIENT_SCALE = 2
CORRECTED_STEP = 3
CORRECTIONS = 4


class UpdateCallback(NamedTuple):
    """The address of a compiled update, its constants in the network's dtype, and the optimizer's in float64."""

    address: int
    constants: Array
    optimizer_parameters: Array
    average_from: int


class StateVectors(NamedTuple):
    """The arrays of an `OptimizerState`, flattened. An unused one is empty."""

    params: Array
    moments: Array
    average_lag: Array
    snapshot: Array


@register_pass(mutates_CFG=False, analysis_only=False)
class _DemoteConstants(FunctionPass):  # type: ignore[misc]
    """Make a function's numeric literals float32. Numba would otherwise compute ``1 - beta`` in float64."""

    _name = "schuss_demote_constants"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        assignments = [each for block in state.func_ir.blocks.values() for each in block.find_insts(ir.Assign)]
        operations = [each.value for each in assignments if getattr(each.value, "op", None) == "binop"]
        operand_names = {operand.name for operation in operations for operand in (operation.lhs, operation.rhs)}
        for assignment in assignments:
            constant = assignment.value
            is_number = isinstance(constant, ir.Const) and type(constant.value) in (int, float)
            if is_number and assignment.target.name in operand_names:
                constant.value = np.float32(constant.value)
        return True


class _Float32Compiler(CompilerBase):  # type: ignore[misc]
    """Numba's compiler with `_DemoteConstants`."""

    def define_pipelines(self) -> list[Any]:
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.add_pass_after(_DemoteConstants, IRProcessing)
        pipeline.finalize()
        return [pipeline]


@define_intrinsic
def _view_array(_typing: Context, pointer: types.CPointer, shape: types.BaseTuple) -> Definition:
    """Return the C-ordered array of ``shape`` at ``pointer``. Unlike ``carray``, this needs no runtime of Numba's."""
    array_type = types.Array(pointer.dtype, len(shape), "C")

    def emit_code(context: BaseContext, builder: IRBuilder, _signature: Signature, args: Values) -> Value:
        lengths = cgutils.unpack_tuple(builder, args[1])
        strides = [context.get_constant(types.intp, pointer.dtype.bitwidth // 8)]
        for length in lengths[:0:-1]:
            strides.insert(0, builder.mul(strides[0], length))
        array = context.make_array(array_type)(context, builder)
        context.populate_array(array, data=args[0], shape=lengths, strides=strides, itemsize=strides[-1], meminfo=None)
        return array._getvalue()

    return array_type(pointer, types.UniTuple(types.intp, len(shape))), emit_code


def _get_unit_decay(_optimizer: Optimizer) -> Any:
    return np.float32(1)


def _specialize_optimizer(optimizer_type: type[Optimizer], dtype: str) -> type[Optimizer]:
    """Return the optimizer with a decay of 1, which `FeatureTerms.decay_weight` scales, and arithmetic in ``dtype``."""
    methods: dict[str, Any] = {"get_weight_decay": _get_unit_decay}
    direction = register_inline(optimizer_type.direction)
    # A user's rule may count or index with its literals, so it keeps them.
    if dtype == "float32" and optimizer_type.is_built_in():
        options = {"pipeline_class": _Float32Compiler, "forceinline": True, "no_cpython_wrapper": True}
        methods["direction"] = staticmethod(numba.njit(**options, **JIT_OPTIONS)(direction))
    return type(optimizer_type.__name__, (optimizer_type,), methods)


@functools.cache
def _compile_update(
    optimizer_type: type[Optimizer], parameter_names: tuple[str, ...], is_averaged: bool, dtype: str
) -> Any:
    """Return the callback that updates ``count`` parameters from ``start``, among ``size``."""
    parameter_tuple = make_parameter_tuple(optimizer_type, parameter_names)
    parameter_count = len(parameter_tuple._fields)
    compute_corrections = register_inline(optimizer_type.corrections)
    has_snapshot = issubclass(optimizer_type, SVRG)
    specialized_type = _specialize_optimizer(optimizer_type, dtype)
    update_parameter = register_inline(make_update_function(specialized_type, False, is_averaged, has_snapshot))
    scalar: Callable[[float], Any] = getattr(np, dtype)

    def update_range(
        constants: Pointer,
        optimizer_parameters: Pointer,
        average_from: int,
        step_terms: Pointer,
        params: Pointer,
        moments: Pointer,
        average_lag: Pointer,
        snapshot: Pointer,
        size: int,
        gradient: Pointer,
        start: int,
        count: int,
        is_weight: int,
    ) -> None:
        step = int(step_terms[STEP])
        if step_terms[CORRECTED_STEP] != step:
            exact = to_fixed_tuple(view_vector(optimizer_parameters, 0, parameter_count), parameter_count)
            step_terms[CORRECTIONS], step_terms[CORRECTIONS + 1] = compute_corrections(parameter_tuple(*exact), step)
            step_terms[CORRECTED_STEP] = step
        rounded = to_fixed_tuple(view_vector(constants, CONSTANT_COUNT, parameter_count), parameter_count)
        optimizer = parameter_tuple(*rounded)
        zero = scalar(0)
        one = scalar(1)
        corrections = scalar(step_terms[CORRECTIONS]), scalar(step_terms[CORRECTIONS + 1])
        terms = StepTerms(scalar(step_terms[RATE]), corrections, scalar(max(step - average_from, 0)), zero)
        l2 = constants[ALPHA] if is_weight else zero
        weight_decay = constants[WEIGHT_DECAY] if is_weight else zero
        feature_terms = FeatureTerms(one, zero, l2, one, weight_decay)
        gradient_scale = scalar(step_terms[GRADIENT_SCALE])
        stacked_shape = 2, 1, size
        moment_stack = _view_array(moments, stacked_shape)
        state = (
            _view_array(params, (1, size)),
            moment_stack,
            moment_stack,  # in place of the L1 residuals, which are not used
            _view_array(average_lag, stacked_shape),
            _view_array(snapshot, stacked_shape),
        )
        for i in range(np.uintp(count)):
            index: Any = np.uintp(start) + i  # unsigned, so that Numba emits no check for a negative index
            update_parameter(optimizer, terms, feature_terms, state, 0, index, gradient[i] * gradient_scale)

    vector = types.CPointer(getattr(types, dtype))
    doubles = types.CPointer(types.float64)
    integer = types.intp
    signature = types.void(vector, doubles, integer, doubles, *[vector] * 4, integer, vector, integer, integer, integer)
    variant = f"{optimizer_type.name} {is_averaged} {dtype}"
    return compile_callback(update_range, signature, variant, cache=optimizer_type.is_built_in())


def make_update_callback(
    config: UpdateConfig, alpha: float, weight_decay: float, is_averaged: bool, dtype: str
) -> UpdateCallback:
    """Compile the update of ``config.optimizer`` if necessary, and return the argument for `apply_update`."""
    parameters = config.optimizer.get_parameters()
    callback = _compile_update(type(config.optimizer), tuple(parameters), is_averaged, dtype)
    values = [*parameters.values(), 0.0]  # the last is for the placeholder field of a rule without parameters
    constants = np.array([alpha, weight_decay, *values], dtype)
    return UpdateCallback(callback.address, constants, np.array(values), config.average_from)


@register_inline
def apply_update(
    update: UpdateCallback,
    step_terms: Array,
    state: StateVectors,
    gradient: Array,
    start: int,
    count: int,
    is_weight: int,
) -> None:
    """Update ``count`` parameters from ``start`` by ``gradient[:count]``. Only weights are penalized and decayed."""
    shared = update.constants, update.optimizer_parameters, update.average_from, step_terms
    vectors = state.params, state.moments, state.average_lag, state.snapshot, len(state.params)
    call_void_function(update.address, shared + vectors + (gradient, start, count, np.intp(is_weight)))
