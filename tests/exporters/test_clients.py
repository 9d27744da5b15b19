"""The four clients as programs, against `nin predict`. Local mock servers replace TF Serving."""

import base64
import http.server
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from nin_keras import export, load
from nin_keras.cli.main import main
from nin_keras.inference.runtimes.saved_model import GraphSession
from nin_keras.models.structure import get_output_layer
from nin_keras.models.transfer import load_network
from tests.helpers import ROOT, make_square_images, run_python

MAX_BATCH_SIZE = int(re.search(r"max_batch_size { value: (\d+)", (ROOT / "export/batching.config").read_text())[1])
REQUEST_LIMIT = 40  # images per request that the mock servers accept


@pytest.fixture(scope="module")
def export_directory(run, tmp_path_factory):
    """The run's model, with non-ASCII class names, and thresholds under which the last class is never predicted."""
    network, directory = load_network(run), tmp_path_factory.mktemp("export")
    output_layer = get_output_layer(network)
    output_layer.spec = replace(output_layer.spec, class_names=("青", "grün\nrot", "red"), thresholds=(1e-8, 1e-8, 1.0))
    export(network, directory)
    return directory


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    directory, images = tmp_path_factory.mktemp("images"), make_square_images(REQUEST_LIMIT + 2, seed=5)[0]
    images[1] = 255
    paths = [directory / name for name in ("é\tred\n.png", *(f"{index}.png" for index in range(1, len(images))))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    (directory / "corrupt.png").write_bytes(b"not an image")
    Image.new("1", (1, 100_001)).save(directory / "tall.png")
    return [*map(str, paths), str(directory / "corrupt.png"), str(directory / "tall.png")]


@pytest.fixture(scope="module")
def run_signature(export_directory):
    session = GraphSession(export_directory / "savedmodel/1")

    def compute_outputs(signature, contents):
        assert len(contents) <= REQUEST_LIMIT <= MAX_BATCH_SIZE
        names = list(session.signatures[signature].outputs)
        return dict(zip(names, session.run_signature(signature, contents, *names), strict=True))

    return compute_outputs


@pytest.fixture
def rest_target(run_signature):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            contents = [base64.b64decode(instance["b64"]) for instance in request["instances"]]
            try:
                outputs = run_signature(request["signature_name"], contents)
                rows = zip(*(values.tolist() for values in outputs.values()), strict=True)
                status, reply = 200, {"predictions": [dict(zip(outputs, row, strict=True)) for row in rows]}
            except tf.errors.InvalidArgumentError as error:
                status, reply = 400, {"error": error.message}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply, default=bytes.decode).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def grpc_target(run_signature):
    class Service(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            try:
                outputs = run_signature(
                    request.model_spec.signature_name, tf.make_ndarray(request.inputs["image_bytes"])
                )
            except tf.errors.InvalidArgumentError as error:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, error.message[:1000])
            return predict_pb2.PredictResponse(outputs={name: tf.make_tensor_proto(outputs[name]) for name in outputs})

    server = grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(None)


@pytest.mark.parametrize("client", ["onnx", "tflite", "rest", "grpc"])
def test_client_output_matches_nin_predict(client, export_directory, image_paths, request, capsys):
    assert main(["predict", str(export_directory / "model.onnx"), *image_paths]) == 1
    ascii_output = capsys.readouterr().out.encode("ascii", "backslashreplace").decode()
    expected = [line.split("\t") for line in ascii_output.splitlines()]
    target = {"onnx": "model.onnx", "tflite": "model_maps.tflite"}.get(client) or request.getfixturevalue(
        f"{client}_target"
    )
    environment = {"PYTHONIOENCODING": "ascii", "NO_PROXY": "*", "no_proxy": "*"}

    result = run_python(f"{client}_client.py", target, *image_paths, cwd=export_directory, check=False, **environment)

    actual = [line.split("\t") for line in result.stdout.splitlines()]
    assert [cells[:2] + cells[3:] for cells in actual] == [cells[:2] + cells[3:] for cells in expected]
    assert [float(cells[2]) for cells in actual] == pytest.approx([float(cells[2]) for cells in expected], abs=1e-3)
    assert len(actual) == len(image_paths) - 2 and actual[1][3] == "unfamiliar"
    assert {cells[1] for cells in actual} == {"\\u9752", "gr\\xfcn\\nrot"}
    assert np.argmax(load(export_directory / "model.onnx").predict(image_paths[2])) == 2
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert re.search(r"corrupt\.png: .*JPEG", result.stderr) and re.search(r"tall\.png: .*100,000", result.stderr)


def test_tflite_client_prints_note_when_file_has_no_ood_score(export_directory, image_paths):
    result = run_python("tflite_client.py", "model.tflite", image_paths[1], cwd=export_directory)
    assert "Use model_maps.tflite" in result.stderr
