"""One pass of the real backbone on a CPU: our precisions, `transformers`, ONNX Runtime, OpenVINO.

OpenVINO is no dependency of diki: pip install openvino nncf
"""

import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context

import numpy as np
import torch
import torch.nn.functional as F
from peers import median_seconds, normalised, reference, reference_features
from PIL import Image

from diki.backbone.encoder import frozen_pass, pixels_of
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.bank import backbone_of
from diki.data.images import batched, decode

CALIBRATION_IMAGES = 32


def one_pass(name, images, work, rounds):
    """Images a second, and the cosine to fp32. The exports run one image at a time."""
    native = Hardware.choose("cpu")
    precisions = dict.fromkeys(("fp32", native.precision, "int8"))
    ours = {each: Backbone.load(name, Hardware.choose("cpu", each)) for each in precisions}
    exact = ours["fp32"]
    pixels = torch.from_numpy(np.stack([decode(x, exact.preprocessing).pixels for x in images]))
    calibration, pixels = pixels[:CALIBRATION_IMAGES], pixels[CALIBRATION_IMAGES:]

    engines = {f"diki {each}": _diki(backbone) for each, backbone in ours.items()}
    for dtype, precision in {torch.float32: "fp32", native.dtype: native.precision}.items():
        engines[f"transformers {precision}"] = _transformers(exact, dtype)
    engines["OpenVINO int8"] = _openvino(exact, calibration, work / "openvino/model.xml")
    found = {
        name: F.normalize(torch.cat([engine(x).float() for x in pixels.split(native.batch_size)]))
        for name, engine in engines.items()
    }
    cosines = {name: 100 * (each * found["diki fp32"]).sum(1) for name, each in found.items()}
    for each in ("fp32", "int8"):
        engines[f"ONNX Runtime, the export in {each}"] = _export(work / f"ridge-{each}.onnx")

    batch = pixels[: native.batch_size]
    jobs = {name: lambda engine=engine: engine(batch) for name, engine in engines.items()}
    rates = {name: len(batch) / seconds for name, seconds in median_seconds(jobs, rounds).items()}
    return {
        "rates": rates,
        "int8_over": {name: rates["diki int8"] / rate for name, rate in rates.items()},
        "cosine in percent": {
            name: {"mean": each.mean().item(), "least": each.min().item()}
            for name, each in cosines.items()
        },
    }


def from_files(bank, files, rounds):
    """`predict`, against the processor and model of `transformers` in the same precision.

    They are timed in a process each, as users run them, and then in one. There they share an
    allocator, which diki has made keep its memory.
    """
    figures, spawn = {}, partial(ProcessPoolExecutor, 1, get_context("spawn"))
    with spawn() as ours, spawn() as theirs:
        for way, peers_pool in (("apart", theirs), ("together", ours)):
            pools = {"diki": ours, "pass": ours, "transformers": peers_pool}
            jobs = {name: partial(_run_in, pool, name, bank, files) for name, pool in pools.items()}
            seconds = median_seconds(jobs, rounds)
            figures[way] = {
                "rates": {name: len(files) / taken for name, taken in seconds.items()},
                "ratio": seconds["transformers"] / seconds["diki"],
            }
    return figures


def _run_in(pool, name, bank, files):
    pool.submit(_run, name, pickle.dumps(bank), tuple(files)).result()


def _run(*job):
    _job(*job)()


@cache
def _job(name, pickled, files):
    backbone = backbone_of(bank := pickle.loads(pickled))
    hardware = backbone.hardware
    if name == "diki":
        return lambda: bank.predict(files)
    if name == "pass":
        pixels = pixels_of(decode(file, backbone.whole_picture) for file in files)
        return lambda: [
            frozen_pass(backbone.inference, x) for x in pixels.split(hardware.batch_size)
        ]
    from transformers import SiglipImageProcessorPil

    processor = SiglipImageProcessorPil.from_pretrained(backbone.checkpoint.folder)
    model = reference(backbone, hardware.dtype)

    @torch.no_grad()
    def peer():
        for batch in batched(files, hardware.batch_size):
            values = processor([Image.open(file) for file in batch], return_tensors="pt")
            reference_features(model, values["pixel_values"].to(hardware.device, hardware.dtype))

    return peer


def _diki(backbone):
    return lambda pixels: frozen_pass(backbone.inference, pixels).embedding


def _transformers(backbone, dtype):
    model = reference(backbone, dtype)
    return torch.no_grad()(lambda x: reference_features(model, normalised(x, "cpu", dtype)))


def _export(file):
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    return lambda pixels: [session.run(None, {"image": image.numpy()}) for image in pixels]


def _openvino(backbone, calibration, file):
    """Static scales with SmoothQuant, which is NNCF's recipe for transformers."""
    os.environ["CI"] = "true"  # which turns their usage reports off
    import nncf
    import openvino

    def values(pixels):
        return normalised(pixels, "cpu", torch.float32)

    if not file.exists():
        tower = reference(backbone, torch.float32).vision_model
        model = openvino.convert_model(tower, example_input=values(calibration[:1]))
        model.reshape([-1, *values(calibration).shape[1:]])
        dataset = nncf.Dataset([values(x).numpy() for x in calibration.split(1)])
        model = nncf.quantize(model, dataset, model_type=nncf.ModelType.TRANSFORMER)
        openvino.save_model(model, file, compress_to_fp16=False)
    compiled = openvino.compile_model(file, "CPU")
    return lambda pixels: torch.from_numpy(compiled(values(pixels).numpy())[1])
