"""Run exported tasks where people deploy them, and compare each output with the bank's answer.

    python tests/check_runtimes.py

The runtimes are installed into a temporary folder. ONNX Runtime Web also needs npm and Chromium.
"""

import json
import re
import shutil
import subprocess
import tempfile
import tomllib
import venv
from pathlib import Path

import numpy as np
import tiny
from playwright.sync_api import sync_playwright

from diki import Bank

ROOT = Path(__file__).parents[1]
WEB_BUNDLES = {"ort.wasm.min.js": "wasm", "ort.webgpu.min.js": "webgpu"}
IN_PYTHON = """
import json, sys
import numpy as np
runtime, model, image = sys.argv[1], sys.argv[2], np.load(sys.argv[3])
if runtime == "openvino":
    import openvino
    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    found = compiled({"image": image}).to_tuple()
elif runtime == "opencv":
    import cv2, onnxruntime
    names = [each.name for each in onnxruntime.InferenceSession(model).get_outputs()]
    network = cv2.dnn.readNetFromONNX(model)
    network.setInput(image)
    found = network.forward(names)
else:
    import onnxruntime
    found = onnxruntime.InferenceSession(model).run(None, {"image": image})
print(json.dumps([each.astype(float).flatten().tolist() for each in found]))
"""
IN_A_BROWSER = """async ([model, provider, pixels, shape]) => {
  const session = await ort.InferenceSession.create(model, { executionProviders: [provider] });
  const found = await session.run({ image: new ort.Tensor("uint8", pixels, shape) });
  return session.outputNames.map((name) => Array.from(found[name].data, Number));
}"""


def exported(folder):
    """Yield each model, an image, and the outputs that the bank expects. None stands for any."""
    crops = Bank.create(folder / "crops", backbone=tiny.save_dinov2(folder / "dino"), **tiny.FP32)
    with tiny.always_trained():
        crops.learn(tiny.pairs("warm"), task="warm")
    parts = Bank.create(folder / "parts", backbone=tiny.save_siglip(folder / "siglip"), **tiny.FP32)
    parts.learn(tiny.parts(), task="part", good="good", method="ridge")
    red, good, dent = tiny.images("warm")[0].resize((61, 47)), tiny.part(90), tiny.part(91, "dent")
    for bank, task, images, options in (
        (crops, "warm", [red], {"min_accuracy": 0.8}),
        (parts, "part", [good, dent], {"max_miss": 0.2}),
    ):
        for int8 in (False, True):
            file = folder / f"{task}{'-int8' * int8}.onnx"
            classes = bank.export(task, file, int8=int8, **options).classes
            for image, it in zip(images, bank.predict(images, top=None, **options), strict=True):
                scores = {each.label: each.score for each in it.top}
                where = [None, None if int8 else it.region] if it.region else []
                expected = [[scores[name] for name in classes], it.familiar, it.novelty, *where]
                yield file, np.asarray(image), [*expected, it.accepted], 0.15 if int8 else 0.01


def compare(runtime, case, found):
    file, _, expected, tolerance = case
    for ours, theirs in zip(expected, found, strict=True):
        is_same = ours is None or np.allclose(theirs, ours, rtol=tolerance, atol=tolerance)
        assert is_same, f"{runtime} gives {theirs} for {file.name}, and the bank {ours}."


def check_in_python(folder, cases):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (lowest,) = re.findall(r"onnxruntime>=([\d.]+)", " ".join(extras["export"]))
    venv.create(folder / "env", with_pip=True)
    pip = [folder / "env/bin/pip", "install", "--quiet"]
    subprocess.run(
        [*pip, f"onnxruntime=={lowest}", "openvino", "opencv-python-headless"], check=True
    )
    subprocess.run([pip[0], "uninstall", "--quiet", "--yes", "openvino-telemetry"], check=True)
    for runtime in (f"onnxruntime {lowest}", "openvino", "opencv"):
        for case in cases:
            np.save(folder / "image.npy", case[1])
            command = [folder / "env/bin/python", "-c", IN_PYTHON, runtime, case[0], "image.npy"]
            compare(runtime, case, json.loads(subprocess.check_output(command, cwd=folder)))
        print(f"The exports run in {runtime}.")


def check_in_a_browser(folder, cases):
    if not (chromium := shutil.which("chromium")) or not shutil.which("npm"):
        print("ONNX Runtime Web was not tried: it needs npm and Chromium.")
        return
    subprocess.run(
        ["npm", "install", "--silent", "--prefix", folder, "onnxruntime-web"], check=True
    )
    site = "http://localhost/"

    def from_disk(route):
        route.fulfill(path=folder / route.request.url.removeprefix(site))

    with sync_playwright() as playwright:
        flags = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.route("**/*", from_disk)
        for bundle, provider in WEB_BUNDLES.items():
            script = f'<script src="node_modules/onnxruntime-web/dist/{bundle}"></script>'
            (folder / "index.html").write_text(script)
            page.goto(f"{site}index.html")
            for case in cases:
                given = [case[0].name, provider, case[1].flatten().tolist(), case[1].shape]
                compare(bundle, case, page.evaluate(IN_A_BROWSER, given))
            print(f"The exports run in ONNX Runtime Web, on {provider}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        models = list(exported(Path(temporary)))
        check_in_python(Path(temporary), models)
        check_in_a_browser(Path(temporary), models)
