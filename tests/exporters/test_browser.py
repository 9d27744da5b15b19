"""`nin.js` in Node.js and `index.html` in headless Chromium, against the package's own results."""

import functools
import json
import os
import shutil
import subprocess
import threading
from dataclasses import asdict
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from nin_keras import ImageRule, export, load
from nin_keras.images.image_rule import read
from nin_keras.inference.heatmaps import compute_heatmap, upsample_heatmap
from nin_keras.models.structure import update_spec
from nin_keras.models.transfer import load_network
from tests.helpers import ROOT, make_smooth_image, make_square_images, save_with_orientation

sync_api = pytest.importorskip("playwright.sync_api")  # `make test-browser` installs it
expect = sync_api.expect
pytestmark = pytest.mark.browser
CLASS_NAMES = ["<img src=x onerror=alert(1)>", "gr\teen", "red 猫" * 20]
RULES = [
    ImageRule(),
    ImageRule(background=0),
    ImageRule("bilinear", upright=False),
    ImageRule("bicubic", "crop"),
    ImageRule("nearest", "pad"),
]
# Both environments run this function, on file names and the fields of an `ImageRule`.
PREPROCESS_SCRIPT = """async ([names, reading, shape]) => {
    const { Model } = await import("./nin.js");
    const model = new Model(null, null, { reading, input_shape: shape, class_names: [] });
    return Promise.all(names.map(async (name) => Array.from(await model.preprocess(name))));
}"""
EXPLAIN_SCRIPT = """async (name) => {
    const model = await (await import("./nin.js")).loadModel("model.onnx");
    const { label, probabilities, unfamiliarity, heatmap } = await model.explain(name, 60);
    return { label, probabilities, unfamiliarity, heatmap: Array.from(heatmap) };
}"""


@pytest.fixture(scope="module")
def directory(run, tmp_path_factory):
    directory, network = tmp_path_factory.mktemp("export"), load_network(run)
    update_spec(network, class_names=tuple(CLASS_NAMES), thresholds=(0.1, 0.3, 0.6))
    export(network, directory, "onnx")
    (directory / "node_modules").symlink_to(ROOT / ".venv-node/node_modules")
    for index, image in enumerate(make_square_images(3, 60)[0]):
        Image.fromarray(image[:45]).save(directory / f"<b>{index}.png")
    (directory / "notes.png").write_text("not an image")
    return directory


@pytest.fixture(scope="module")
def image_names(directory):
    image, paths = make_smooth_image(403, 301), []
    for orientation in range(1, 9):
        paths.append(
            save_with_orientation(image, directory / f"{orientation}.jpg", orientation, quality=95, subsampling=0)
        )
    paths += [
        save_with_orientation(image, directory / f"rotated.{suffix}", 6, lossless=True) for suffix in ("png", "webp")
    ]
    transparent = image.copy()
    transparent.putalpha(Image.linear_gradient("L").resize(image.size))
    deep = Image.fromarray(np.asarray(image.convert("L")).astype("uint16") * 257)
    variants = {
        "alpha.png": transparent,
        "deep.png": deep,
        "gray.jpg": image.convert("L"),
        "small.png": image.resize((9, 7)),
    }
    for name, variant in variants.items():
        variant.save(directory / name)
    return [*(path.name for path in paths), *variants]


@pytest.fixture(scope="module")
def server_url(directory):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    executable_path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert executable_path, "Install Chromium, or set CHROMIUM to the path of a Chromium or Chrome."
    with sync_api.sync_playwright() as playwright:
        camera_flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
        yield playwright.chromium.launch(executable_path=executable_path, args=camera_flags)


@pytest.fixture
def page(browser, server_url):
    page = browser.new_page(viewport={"width": 360, "height": 640})
    page.route(lambda url: not url.startswith(server_url), lambda route: route.abort())
    page.goto(server_url)
    expect(page.locator("#choose")).to_be_enabled(timeout=60_000)
    yield page
    page.close()


@pytest.fixture(params=["node", "chromium"])
def call_script(request, directory):
    def call_in_node(script, argument):
        program = f"console.log(JSON.stringify(await ({script})({json.dumps(argument)})))"
        command = ["node", "--input-type=module", "--eval", program]
        return json.loads(subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, check=True).stdout)

    return call_in_node if request.param == "node" else request.getfixturevalue("page").evaluate


def test_preprocessing_matches_image_rule(call_script, directory, image_names):
    for rule, shape in [*((rule, (20, 24, 3)) for rule in RULES), (ImageRule(), (20, 24, 1))]:
        for name, values in zip(
            image_names, call_script(PREPROCESS_SCRIPT, [image_names, asdict(rule), shape]), strict=True
        ):
            errors = np.abs(np.array(values) - read(directory / name, shape, asdict(rule)).ravel())
            assert errors.max() <= 2 and errors.mean() < 0.5, (rule, name)


def test_16_bit_levels_are_applied_in_node_and_rejected_in_browser(call_script, directory, image_names, request):
    arguments = [["deep.png"], asdict(ImageRule(levels=(20_000, 40_000))), (20, 24, 1)]
    if "chromium" in request.node.name:
        with pytest.raises(Exception, match="16-bit"):
            call_script(PREPROCESS_SCRIPT, arguments)
    else:
        expected = read(directory / "deep.png", arguments[2], arguments[1])
        assert_allclose(call_script(PREPROCESS_SCRIPT, arguments)[0], expected.ravel(), atol=1)


def test_prediction_and_heatmap_match_package(call_script, directory):
    classifier, path = load(directory / "model.onnx"), directory / "<b>1.png"
    result, (label,) = call_script(EXPLAIN_SCRIPT, path.name), classifier.labels(path)
    assert result["label"] == label
    assert_allclose(result["probabilities"], classifier.predict(path)[0], atol=0.005)
    assert_allclose(result["unfamiliarity"], classifier.unfamiliarity(path)[0], rtol=0.05)
    heatmap = compute_heatmap(classifier.class_maps(path)[0], CLASS_NAMES.index(label), classifier.task)
    assert_allclose(result["heatmap"], upsample_heatmap(heatmap, classifier.facts, (45, 60)).ravel(), atol=0.02)


def test_node_command_applies_thresholds_and_continues_after_unreadable_file(directory, image_names):
    result = subprocess.run(
        ["node", "nin.js", "model.onnx", "notes.png", *image_names], cwd=directory, capture_output=True, text=True
    )
    expected = load(directory / "model.onnx").labels([directory / name for name in image_names])
    labels = [line.split("\t")[1].replace(r"\u0009", "\t") for line in result.stdout.splitlines()]
    assert labels == expected and result.returncode == 1 and "Cannot label notes.png" in result.stderr


def test_page_shows_names_as_text_at_phone_width_and_sends_nothing(page, directory):
    requests, paths = [], [*sorted(directory.glob("<b>*")), directory / "notes.png"]
    page.on("request", lambda request: requests.append(request.url))
    page.set_input_files("#files", paths)
    expect(page.locator("figcaption")).to_have_count(4)
    assert page.locator(".label").all_text_contents() == load(directory / "model.onnx").labels(paths[:3])
    expect(page.locator("figcaption").first).to_contain_text("<b>0.png")
    expect(page.locator("figcaption").last).to_contain_text("Cannot label notes.png")
    assert page.locator("figure img, figure b").count() == 0 and page.locator("canvas.overlay:visible").count() == 3
    page.uncheck("#show-heatmap")
    assert page.locator("canvas.plain:visible").count() == 3 and page.locator("canvas.overlay:visible").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 360 and requests == []


def test_page_labels_dropped_file_and_camera_frames(page):
    page.evaluate("""async () => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([await (await fetch("<b>0.png")).blob()], "dropped.png"));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }""")
    expect(page.locator("figcaption")).to_contain_text("dropped.png")
    page.click("#camera")
    expect(page.locator("figcaption").first).to_contain_text("Camera", timeout=30_000)
    page.click("#camera")
    expect(page.locator("#camera")).to_have_text("Use the camera")


def test_page_loads_pinned_runtime_version_without_local_copy(browser, server_url):
    package = ROOT / ".venv-node/node_modules/onnxruntime-web"
    version = json.loads((package / "package.json").read_text())["version"]
    page = browser.new_page()
    page.route(lambda url: "node_modules" in url or not url.startswith(server_url), lambda route: route.abort())
    page.route(
        f"**/onnxruntime-web@{version}/dist/*",
        lambda route: route.fulfill(
            path=package / "dist" / Path(route.request.url).name, headers={"Access-Control-Allow-Origin": "*"}
        ),
    )
    page.goto(server_url)
    expect(page.locator("#choose")).to_be_enabled(timeout=60_000)
