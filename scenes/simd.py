"""SIMD vectors for numba kernels, as portable LLVM IR.

Operators work per lane, and convert a scalar operand to the lane type. Unlike numba's scalars,
lanes never widen, and integers wrap. A comparison returns a mask, which is a vector of booleans.
The functions exist only in compiled code, `count` and `lanes` must be constants, and no index is
bounds-checked. Each is a numba intrinsic: it takes types and returns a signature and an emitter.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

type Vector = Any
LANE_COUNT = 8  # 32-bit lanes in a 256-bit register
_INDEX = ir.IntType(32)
_CACHE_LINE_BYTES = 64


def allocate_aligned(shape: tuple[int, ...], value: float, dtype: type) -> np.ndarray:
    """Return an array filled with `value` that starts on a cache line, for Python callers."""
    size = math.prod(shape)
    buffer: np.ndarray = np.full(size + _CACHE_LINE_BYTES, value, dtype)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + size].reshape(shape)


class _VectorType(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.count))


def _define_intrinsic(function: Callable[..., Any]) -> Any:
    return intrinsic(prefer_literal=True)(function)


def _find_vector(*operands: Any) -> Any:
    return next((operand for operand in operands if isinstance(operand, _VectorType)), None)


def _emit_shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INDEX, len(lanes)), lanes))


def _emit_broadcast(context: Any, builder: Any, value: Any, source: Any, vector: Any) -> Any:
    if source == vector:
        return value
    undefined = context.get_value_type(vector)(ir.Undefined)
    scalar = context.cast(builder, value, source, vector.dtype)
    first = builder.insert_element(undefined, scalar, _INDEX(0))
    return _emit_shuffle(builder, first, undefined, [0] * vector.count)


def _emit_call(builder: Any, name: str, vector: Any, result: Any, arguments: Any) -> Any:
    """Return a call of the LLVM intrinsic `name`, overloaded for the type `vector`."""
    kind = "f" if isinstance(vector.dtype, types.Float) else "i"
    name = f"llvm.{name}.v{vector.count}{kind}{vector.dtype.bitwidth}"
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return the address of `arguments[0][arguments[1]]`, where the index may be a tuple."""
    array_type, index_type = signature.args[:2]
    if array_type.layout != "C":
        raise TypeError(f"A vector access needs a C-contiguous array; got {array_type}.")
    array = context.make_array(array_type)(context, builder, arguments[0])
    pairs: Any = [(arguments[1], index_type)]
    if isinstance(index_type, types.BaseTuple):
        pairs = zip(cgutils.unpack_tuple(builder, arguments[1]), index_type)
    indices = [context.cast(builder, value, source, types.intp) for value, source in pairs]
    return cgutils.get_item_pointer(context, builder, array_type, array, indices)


def _select_instruction(dtype: Any, instructions: str) -> str:
    """Return one of three space-separated `instructions`: float, signed, unsigned or boolean."""
    kind = 0 if isinstance(dtype, types.Float) else 1 if getattr(dtype, "signed", False) else 2
    return instructions.split()[kind]


def _register_operator(function: Any, instructions: str, comparison: str = "") -> None:
    def infer_type(a: Any, b: Any) -> Any:
        vector = _find_vector(a, b)
        return _VectorType(types.boolean, vector.count) if vector and comparison else vector

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _find_vector(*signature.args)
        pairs = zip(arguments, signature.args)
        operands = [_emit_broadcast(context, builder, *pair, vector) for pair in pairs]
        method = getattr(builder, _select_instruction(vector.dtype, instructions))
        return method(comparison, *operands) if comparison else method(*operands)

    type_callable(function)(lambda context: infer_type)
    lower_builtin(function, _VectorType, _VectorType)(emit)
    for scalar in (types.Number, types.Boolean):
        lower_builtin(function, _VectorType, scalar)(emit)
        lower_builtin(function, scalar, _VectorType)(emit)


for _name, _instructions in {
    "add": "fadd add add",
    "sub": "fsub sub sub",
    "mul": "fmul mul mul",
    "truediv": "fdiv - -",
    "and": "- and_ and_",
    "or": "- or_ or_",
    "lshift": "- shl shl",
    "rshift": "- ashr lshr",
}.items():
    _register_operator(getattr(operator, f"__{_name}__"), _instructions)
    _register_operator(getattr(operator, f"__i{_name}__"), _instructions)
for _name, _symbol in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items():
    _register_operator(getattr(operator, _name), "fcmp_ordered icmp_signed icmp_unsigned", _symbol)


@_define_intrinsic
def load_vector(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Return `count` consecutive elements of `array`, from `index` on."""
    vector = _VectorType(array.dtype, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _emit_address(context, builder, signature, arguments)
        return builder.load(address, typ=context.get_value_type(vector), align=1)

    return vector(array, index, count), emit


@_define_intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store the bytes of `vector` in `array`, from `index` on."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments)
        pointer = builder.bitcast(address, arguments[2].type.as_pointer())
        builder.store(arguments[2], pointer, align=1)

    return types.void(array, index, vector), emit


@_define_intrinsic
def gather_vector(_: Any, array: Any, index: Any, offsets: Any, dtype: Any) -> Any:
    """Return the `dtype` values that start `offsets` elements after `array[index]`."""
    vector = _VectorType(dtype.dtype, offsets.count)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base = _emit_address(context, builder, signature, arguments)
        result = context.get_value_type(vector)(ir.Undefined)
        for lane in map(_INDEX, range(vector.count)):
            offset = builder.extract_element(arguments[2], lane)
            address = builder.gep(base, [context.cast(builder, offset, offsets.dtype, types.intp)])
            value = builder.load(address, typ=result.type.element, align=1)
            result = builder.insert_element(result, value, lane)
        return result

    return vector(array, index, offsets, dtype), emit


@_define_intrinsic
def prefetch_element(_: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line of `array[index]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments)
        address = builder.bitcast(address, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _INDEX, _INDEX, _INDEX])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _INDEX(0), _INDEX(3), _INDEX(1)])  # a read, into L1, data

    return types.void(array, index), emit


@_define_intrinsic
def broadcast_scalar(_: Any, value: Any, count: Any) -> Any:
    """Return `count` lanes that equal `value`."""
    vector = _VectorType(value, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(context, builder, arguments[0], value, vector)

    return vector(value, count), emit


@_define_intrinsic
def enumerate_lanes(_: Any, dtype: Any, count: Any) -> Any:
    """Return the vector 0, 1, ..., `count` - 1."""
    vector = _VectorType(dtype.dtype, count.literal_value)

    def emit(context: Any, *_: Any) -> Any:
        return context.get_value_type(vector)(list(range(vector.count)))

    return vector(dtype, count), emit


@_define_intrinsic
def get_lane(_: Any, vector: Any, lane: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return vector.dtype(vector, lane), emit


@_define_intrinsic
def shuffle_lanes(_: Any, a: Any, b: Any, lanes: Any) -> Any:
    """Return the `lanes`, a tuple of constants, of the concatenation of `a` and `b`."""
    indices = [lane.literal_value for lane in lanes]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_shuffle(builder, arguments[0], arguments[1], indices)

    return _VectorType(a.dtype, len(indices))(a, b, lanes), emit


@_define_intrinsic
def convert_lanes(_: Any, vector: Any, dtype: Any) -> Any:
    """Return the lanes of `vector` converted to `dtype`, as C converts numbers."""
    source, target = vector.dtype, dtype.dtype
    is_wider = target.bitwidth > source.bitwidth
    if isinstance(target, types.Float):
        instructions = f"{'fpext' if is_wider else 'fptrunc'} sitofp uitofp"
    else:
        instructions = "fptosi sext zext" if is_wider else "fptosi trunc trunc"

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        method = getattr(builder, _select_instruction(source, instructions))
        return method(arguments[0], context.get_value_type(signature.return_type))

    return _VectorType(target, vector.count)(vector, dtype), emit


@_define_intrinsic
def view_lanes(_: Any, vector: Any, dtype: Any) -> Any:
    """Return the bits of `vector` as lanes of `dtype`, as `ndarray.view` does."""
    result = _VectorType(dtype.dtype, vector.count * vector.dtype.bitwidth // dtype.dtype.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return result(vector, dtype), emit


@_define_intrinsic
def select_lanes(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """Return `a` where `mask` is true and `b` elsewhere. One of the two may be a scalar."""
    vector = _find_vector(a, b)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments[1:], (a, b))
        operands = [_emit_broadcast(context, builder, *pair, vector) for pair in pairs]
        return builder.select(arguments[0], *operands)

    return vector(mask, a, b), emit


@_define_intrinsic
def pack_mask(_: Any, mask: Any) -> Any:
    """Return an int64 whose bit i is lane i of `mask`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(mask.count)), ir.IntType(64))

    return types.int64(mask), emit


def _define_extremum(comparison: str) -> Any:
    def select_extremum(_: Any, a: Any, b: Any) -> Any:
        """Return the extremum of vector `a` and vector or scalar `b`; `b` if either is NaN."""

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = arguments[0], _emit_broadcast(context, builder, arguments[1], b, a)
            name = _select_instruction(a.dtype, "fcmp_ordered icmp_signed icmp_unsigned")
            return builder.select(getattr(builder, name)(comparison, *operands), *operands)

        return a(a, b), emit

    return _define_intrinsic(select_extremum)


def _define_unary_function(name: str, is_reduction: bool = False) -> Any:
    def apply_function(_: Any, vector: Any) -> Any:
        result = vector.dtype if is_reduction else vector

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _emit_call(builder, name, vector, context.get_value_type(result), arguments)

        return result(vector), emit

    return _define_intrinsic(apply_function)


min_lanes, max_lanes = _define_extremum("<"), _define_extremum(">")
floor_lanes, ceil_lanes, abs_lanes = map(_define_unary_function, ("floor", "ceil", "fabs"))
# These two return a scalar, and take signed integers only.
reduce_min = _define_unary_function("vector.reduce.smin", is_reduction=True)
reduce_max = _define_unary_function("vector.reduce.smax", is_reduction=True)
