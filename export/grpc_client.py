"""Label JPEG or PNG files through TF Serving's gRPC API: python grpc_client.py localhost:8500 IMAGE...

Requires tensorflow-serving-api.
"""

import sys
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
from client_common import Prediction, label_files, split_into_requests
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

REQUEST_TIMEOUT_SECONDS = 60


def build_request(paths: list[str]) -> predict_pb2.PredictRequest:
    request = predict_pb2.PredictRequest(model_spec={"name": "nin", "signature_name": "encoded"})
    file_contents = [Path(path).read_bytes() for path in paths]
    request.inputs["image_bytes"].CopyFrom(tf.make_tensor_proto(file_contents))
    return request


def predict_files(channel: grpc.Channel, paths: list[str]) -> list[Prediction]:
    stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    try:
        response = stub.Predict(build_request(paths), timeout=REQUEST_TIMEOUT_SECONDS)
    except grpc.RpcError as error:
        message = f"The server returned {error.code().name}: {error.details()}"
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:  # the server cannot decode one of the files
            raise ValueError(message) from error
        sys.exit(message)
    outputs = {name: tf.make_ndarray(output) for name, output in response.outputs.items()}
    for name in outputs.keys() & {"label", "labels"}:
        outputs[name] = np.vectorize(bytes.decode, otypes=[object])(outputs[name])
    return [{name: values[index] for name, values in outputs.items()} for index in range(len(paths))]


if __name__ == "__main__":
    server_address, image_paths = sys.argv[1], sys.argv[2:]
    with grpc.insecure_channel(server_address) as channel:
        sys.exit(label_files(split_into_requests(image_paths), lambda paths: predict_files(channel, paths)))
