"""The operators and memory that a model needs on TFLite Micro. Each `model` is a `ModelT` of the TFLite schema."""

import math
from typing import Any, NamedTuple

from ai_edge_litert import schema_py_generated
from ai_edge_litert.tools import flatbuffer_utils

from nin_keras.errors import NINError

# The operators of TFLite Micro that support int8 and can occur in an image classifier.
SUPPORTED_OPERATORS = {
    *("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "AVERAGE_POOL_2D", "MAX_POOL_2D", "MEAN", "REDUCE_MAX", "SUM"),
    *("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "QUANTIZE"),
    *("RELU", "RELU6", "LEAKY_RELU", "PRELU", "HARD_SWISH", "LOGISTIC", "TANH", "SOFTMAX"),
    *("CONCATENATION", "SPLIT", "SPLIT_V", "SLICE", "STRIDED_SLICE", "PAD", "PADV2", "RESHAPE", "TRANSPOSE"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}
WEIGHTED_OPERATORS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
REDUCTION_OPERATORS = ("MEAN", "REDUCE_MAX", "SUM")
INTEGER_TYPE_BYTES = {schema_py_generated.TensorType.INT8: 1, schema_py_generated.TensorType.INT32: 4}
ALIGNMENT_BYTES = 16

# The sizes of the interpreter's internal structures, rounded up from its 64-bit build. A 32-bit build needs less.
FIXED_OVERHEAD_BYTES = 2048
BYTES_PER_TENSOR = 32
BYTES_PER_OPERATOR = 192
BYTES_PER_CHANNEL = 8


class ArenaBuffer(NamedTuple):
    """An activation or scratch buffer: its size in bytes, and the indices of the operators during which it is live."""

    size: int
    lifetime: range


def list_operator_names(model: Any) -> list[str]:
    """Return the name of each operator of `model`, in execution order."""
    operators = model.subgraphs[0].operators
    return [str(flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)) for operator in operators]


def remove_float_conversions(model: Any) -> None:
    """Give `model` an int8 input and output, if its first and last operators only convert from and to float."""
    graph, names = model.subgraphs[0], list_operator_names(model)
    if (names[0], names[-1]) != ("QUANTIZE", "DEQUANTIZE"):
        return
    quantize, *graph.operators, dequantize = graph.operators
    removed_indices = {*quantize.inputs, *dequantize.outputs}
    kept_indices = [index for index in range(len(graph.tensors)) if index not in removed_indices]
    new_indices = {-1: -1} | {old: new for new, old in enumerate(kept_indices)}  # -1 is an omitted optional input
    graph.tensors = [graph.tensors[index] for index in kept_indices]
    for operator in graph.operators:
        operator.inputs = [new_indices[index] for index in operator.inputs]
        operator.outputs = [new_indices[index] for index in operator.outputs]
    graph.inputs, graph.outputs = [new_indices[quantize.outputs[0]]], [new_indices[dequantize.inputs[0]]]
    (signature,) = model.signatureDefs
    signature.signatureKey = "micro"
    signature.inputs[0].tensorIndex, signature.outputs[0].tensorIndex = graph.inputs[0], graph.outputs[0]


def validate_operators(model: Any) -> None:
    """Raise if `model` has an operator that TFLite Micro does not support, or one with a non-integer output."""
    graph = model.subgraphs[0]
    unsupported_names = {
        name
        for name, operator in zip(list_operator_names(model), graph.operators, strict=True)
        if name not in SUPPORTED_OPERATORS
        or any(graph.tensors[index].type not in INTEGER_TYPE_BYTES for index in operator.outputs)
    }
    if unsupported_names:
        reported_names = ", ".join(sorted(unsupported_names - {"DEQUANTIZE"} or unsupported_names))
        raise NINError(f"The network needs operations that TFLite Micro cannot do in integers: {reported_names}.")


def estimate_arena_size(model: Any) -> int:
    """Return a tensor arena size, in bytes, that is sufficient to run `model` with the reference kernels."""
    graph = model.subgraphs[0]
    channel_count = sum(
        graph.tensors[operator.outputs[0]].shape[-1]
        for name, operator in zip(list_operator_names(model), graph.operators, strict=True)
        if name in WEIGHTED_OPERATORS
    )
    overhead_bytes = (
        FIXED_OVERHEAD_BYTES
        + BYTES_PER_TENSOR * len(graph.tensors)
        + BYTES_PER_OPERATOR * len(graph.operators)
        + BYTES_PER_CHANNEL * channel_count
    )
    return _align_size(overhead_bytes + _compute_planned_size(_list_buffers(model)))


def _list_buffers(model: Any) -> list[ArenaBuffer]:
    """Return the activation buffers of `model` by tensor index, followed by its scratch buffers."""
    graph = model.subgraphs[0]
    # These map a tensor index to an operator index.
    first_uses = dict.fromkeys(graph.inputs, -1)
    last_uses: dict[int, int] = {}
    scratch_buffers = []
    for operator_index, (name, operator) in enumerate(zip(list_operator_names(model), graph.operators, strict=True)):
        first_uses |= dict.fromkeys(operator.outputs, operator_index)
        last_uses |= dict.fromkeys([*operator.inputs, *operator.outputs], operator_index)
        if name in REDUCTION_OPERATORS:  # they accumulate in 32 bits
            size = _align_size(4 * math.prod(graph.tensors[operator.outputs[0]].shape))
            scratch_buffers.append(ArenaBuffer(size, range(operator_index, operator_index + 1)))

    activation_buffers = []
    for tensor_index in sorted(first_uses):
        tensor = graph.tensors[tensor_index]
        size = _align_size(math.prod(tensor.shape) * INTEGER_TYPE_BYTES[tensor.type])
        activation_buffers.append(ArenaBuffer(size, range(first_uses[tensor_index], last_uses[tensor_index] + 1)))
    return activation_buffers + scratch_buffers


def _compute_planned_size(buffers: list[ArenaBuffer]) -> int:
    """Return the bytes that the interpreter's greedy memory planner needs for `buffers`.

    It allocates the largest buffer first, each at the lowest offset that is free throughout its lifetime.
    """
    allocations: list[tuple[int, int, range]] = []  # the start offset, end offset and lifetime
    for size, lifetime in sorted(buffers, key=lambda buffer: buffer.size)[::-1]:
        offset = 0
        for start, end, other_lifetime in sorted(allocations, key=lambda allocation: allocation[0]):
            lifetimes_overlap = other_lifetime.start < lifetime.stop and lifetime.start < other_lifetime.stop
            if lifetimes_overlap and start < offset + size:
                offset = max(offset, end)
        allocations.append((offset, offset + size, lifetime))
    return max(end for _, end, _ in allocations)


def _align_size(size: int) -> int:
    return math.ceil(size / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
