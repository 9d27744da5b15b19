"""Run requests through the C++ loader and session that TF Serving uses: python serving_loader.py MODEL REQUESTS

REQUESTS holds a pickled list of `(signature name, shape, content)`, where content is the bytes of a uint8 tensor or a
list of strings. The replies replace it: for each request, a dict of nested lists, or the error's message. Unlike
`tf.compat.v1.Session`, the C API checks no input shape.
"""

import ctypes
import math
import pickle
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

LIBRARY = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))
STRING_BYTES = 24  # sizeof(TF_TString)


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


def call_c_api(name, *arguments, result_type=c_void_p):
    function = getattr(LIBRARY, f"TF_{name}")
    function.restype = result_type
    result = function(*arguments)
    return c_void_p(result) if result_type is c_void_p else result


def create_tensor(shape, content):
    is_string = isinstance(content, list)
    dtype, byte_count = (tf.string, STRING_BYTES * len(content)) if is_string else (tf.uint8, len(content))
    dimensions = (c_int64 * len(shape))(*shape)
    tensor = call_c_api("AllocateTensor", dtype.as_datatype_enum, dimensions, len(shape), c_size_t(byte_count))
    address = call_c_api("TensorData", tensor).value
    if is_string:
        for index, string in enumerate(content):
            call_c_api("StringInit", element := c_void_p(address + index * STRING_BYTES))
            call_c_api("StringCopy", element, string, c_size_t(len(string)))
    else:
        ctypes.memmove(address, content, byte_count)
    return tensor


def read_tensor(tensor):
    rank = call_c_api("NumDims", tensor, result_type=c_int)
    shape = [call_c_api("Dim", tensor, axis, result_type=c_int64) for axis in range(rank)]
    address = call_c_api("TensorData", tensor).value
    if call_c_api("TensorType", tensor, result_type=c_int) != tf.string.as_datatype_enum:
        return np.frombuffer(ctypes.string_at(address, 4 * math.prod(shape)), "float32").reshape(shape).tolist()
    elements = (c_void_p(address + index * STRING_BYTES) for index in range(math.prod(shape)))
    strings = [
        ctypes.string_at(
            call_c_api("StringGetDataPointer", element), call_c_api("StringGetSize", element, result_type=c_size_t)
        )
        for element in elements
    ]
    return np.array(strings, object).reshape(shape).tolist()


def find_output(graph, tensor_info):
    operation_name, index = tensor_info.name.split(":")
    return Output(call_c_api("GraphOperationByName", graph, operation_name.encode()), int(index))


def run_request(session, graph, signature, shape, content):
    (input_info,), status, count = signature.inputs.values(), call_c_api("NewStatus"), len(signature.outputs)
    inputs = (Output * 1)(find_output(graph, input_info)), (c_void_p * 1)(create_tensor(shape, content)), 1
    outputs = (Output * count)(*(find_output(graph, info) for info in signature.outputs.values()))
    results = (c_void_p * count)()
    call_c_api("SessionRun", session, None, *inputs, outputs, results, count, None, 0, None, status)
    if message := call_c_api("Message", status, result_type=c_char_p):
        return message.decode()
    return {name: read_tensor(c_void_p(result)) for name, result in zip(signature.outputs, results, strict=True)}


if __name__ == "__main__":
    model_directory, requests_path = map(Path, sys.argv[1:])
    graph, status, tags = call_c_api("NewGraph"), call_c_api("NewStatus"), (c_char_p * 1)(b"serve")
    options = call_c_api("NewSessionOptions")
    session = call_c_api(
        "LoadSessionFromSavedModel", options, None, bytes(model_directory), tags, 1, graph, None, status
    )
    if message := call_c_api("Message", status, result_type=c_char_p):
        sys.exit(message.decode())
    signatures = SavedModel.FromString((model_directory / "saved_model.pb").read_bytes()).meta_graphs[0].signature_def
    requests = pickle.loads(requests_path.read_bytes())
    replies = [run_request(session, graph, signatures[name], shape, content) for name, shape, content in requests]
    requests_path.write_bytes(pickle.dumps(replies))
