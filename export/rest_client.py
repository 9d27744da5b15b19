"""Label JPEG or PNG files through TF Serving's REST API: python rest_client.py http://localhost:8501 IMAGE..."""

import base64
import json
import sys
import urllib.error
import urllib.request
from http import HTTPStatus
from pathlib import Path

from client_common import Prediction, label_files, split_into_requests

REQUEST_TIMEOUT_SECONDS = 60


def build_request(server_url: str, paths: list[str]) -> urllib.request.Request:
    instances = [{"b64": base64.b64encode(Path(path).read_bytes()).decode()} for path in paths]
    body = json.dumps({"signature_name": "encoded", "instances": instances}).encode()
    return urllib.request.Request(f"{server_url}/v1/models/nin:predict", body, {"Content-Type": "application/json"})


def predict_files(server_url: str, paths: list[str]) -> list[Prediction]:
    request = build_request(server_url, paths)
    try:
        with urllib.request.urlopen(request, timeout=REQUEST_TIMEOUT_SECONDS) as response:
            return json.load(response)["predictions"]
    except urllib.error.HTTPError as error:
        message = f"The server returned {error.code}: {error.read().decode(errors='replace')}"
        if error.code == HTTPStatus.BAD_REQUEST:  # the server cannot decode one of the files
            raise ValueError(message) from error
        sys.exit(message)
    except OSError as error:
        sys.exit(f"Cannot reach {server_url}: {error}")


if __name__ == "__main__":
    server_url, image_paths = sys.argv[1], sys.argv[2:]
    sys.exit(label_files(split_into_requests(image_paths), lambda paths: predict_files(server_url, paths)))
