"""Compare an export's page with `nin predict`: python benchmarks/browser.py EXPORT_DIRECTORY IMAGE_DIRECTORY

It needs playwright, Chromium on the path, and `npm install` in the export directory.
"""

import argparse
import functools
import json
import shutil
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import common
import numpy as np
from playwright.sync_api import sync_playwright

IMAGE_COUNT = 100
PREDICT_SCRIPT = """async (input) => {
    const model = await (await import("./nin.js")).loadModel("model.onnx");
    const results = [];
    for (const file of input.files) {
        const { label, probabilities } = await model.predict(file);
        results.push({ label, probabilities });
    }
    return results;
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export_directory", type=Path)
    parser.add_argument("image_directory", type=Path)
    arguments = parser.parse_args()
    all_paths = sorted(arguments.image_directory.rglob("*.jpg"))
    paths = all_paths[:: max(1, len(all_paths) // IMAGE_COUNT)][:IMAGE_COUNT]
    model_path = arguments.export_directory / "model.onnx"
    expected = json.loads(common.time_python_command("-m", "nin_keras", "predict", model_path, *paths, "--json")[1])

    handler = functools.partial(SimpleHTTPRequestHandler, directory=arguments.export_directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        page.wait_for_selector("#choose:enabled")
        page.evaluate(
            "document.body.append(Object.assign(document.createElement('input'), {type: 'file', multiple: true}))"
        )
        file_input = page.locator("body > input")
        file_input.set_input_files(paths)
        start_time = time.perf_counter()
        actual = file_input.evaluate(PREDICT_SCRIPT)
        seconds = time.perf_counter() - start_time
        server.shutdown()

    pairs = list(zip(actual, expected, strict=True))
    same_count = sum(result["label"] == reference["label"] for result, reference in pairs)
    errors = [
        np.abs(np.subtract(result["probabilities"], list(reference["scores"].values()))).max()
        for result, reference in pairs
    ]
    print(f"The same label on {same_count} of {len(paths)} images, at {1000 * seconds / len(paths):.0f} ms each")
    print(f"Probabilities differ by up to {max(errors):.4f}, and by {np.median(errors):.4f} for the median image")


if __name__ == "__main__":
    main()
