"""Downloading from a local mock of the Hugging Face Hub."""

import http.server
import threading

import pytest

from nin_keras.backbones.weights import _fetch_weights_file
from nin_keras.config.backbones import BACKBONES
from tests.helpers import make_square_images, run_python, write_image_directory

BACKBONE = BACKBONES["mobilenetv4"]
DISABLE_SLEEP = "import time; time.sleep = lambda seconds: None; import sys, nin_keras.cli.main as cli"


@pytest.fixture
def start_hub(tmp_path):
    """Yield a function that starts a mock hub, and returns its environment variables and its requested paths.

    The hub responds with each of `statuses` in turn, and then with 200.
    """
    content, servers = _fetch_weights_file(BACKBONE).read_bytes(), []

    def start_server(statuses):
        requested_paths, remaining_statuses = [], iter(statuses)

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_HEAD(self):
                requested_paths.append(self.path)
                self.send_response(status := next(remaining_statuses, 200))
                self.send_header("Content-Length", len(content) if status == 200 else 0)
                self.send_header("X-Repo-Commit", BACKBONE.revision)
                self.send_header("ETag", f'"{BACKBONE.sha256}"')
                self.end_headers()
                if status == 200 and self.command == "GET":
                    self.wfile.write(content)

            do_GET = do_HEAD

        servers.append(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        cache, endpoint = str(tmp_path / "hub"), f"http://127.0.0.1:{servers[-1].server_port}"
        environment = {"HF_ENDPOINT": endpoint, "HF_HOME": cache, "HF_HUB_CACHE": cache, "NO_PROXY": "*"}
        environment["HF_HUB_ETAG_TIMEOUT"] = "10"  # the library's default, in place of any inherited value
        return environment, requested_paths

    yield start_server
    for server in servers:
        server.shutdown()


@pytest.mark.colab
def test_download_retries_busy_hub_at_pinned_revision(start_hub):
    environment, requested_paths = start_hub([503, 429, 503])
    script = f"""{DISABLE_SLEEP}
from nin_keras.backbones import weights
weights.load_backbone_weights("mobilenetv4")
print(weights._fetch_weights_file(weights.BACKBONES["mobilenetv4"]))"""
    assert environment["HF_HOME"] in run_python("-c", script, **environment).stdout
    downloads = {path for path in requested_paths if "/resolve/" in path}
    assert downloads == {f"/{BACKBONE.repository}/resolve/{BACKBONE.revision}/model.safetensors"}


def test_train_fails_and_names_backbone_none_when_hub_stays_busy(start_hub, tmp_path):
    environment, requested_paths = start_hub([503] * 100)
    image_directory = write_image_directory(tmp_path / "images", *make_square_images(9, 96))
    arguments = ["train", str(image_directory), "--out", str(tmp_path / "run")]
    result = run_python("-c", f"{DISABLE_SLEEP}; sys.exit(cli.main({arguments}))", check=False, **environment)
    assert result.returncode == 1 and "--backbone none" in result.stderr and "Traceback" not in result.stderr
    assert len(requested_paths) > 2 and not (tmp_path / "run").exists()
