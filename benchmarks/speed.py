"""The speed of diki beside its peers. Run nothing else beside it.

    python benchmarks/speed.py DATA WORK [CHECK...] [--device D] [--precision P]

DATA holds mini/ and hard/, as README.md here describes. Some checks use what earlier ones have
left in WORK. The first three need neither the data nor a download: they time random
weights of the real shapes. Figures go to results/speed-DEVICE-PRECISION.json.
"""

import argparse
import io
import json
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import engines
import fidelity
import httpx
import numpy as np
import peers
import psutil
from PIL import Image
from recording import DIKI, alone, record, run_measured

from diki import Bank
from diki.backbone.checkpoint import Checkpoint
from diki.backbone.encoder import frozen_pass
from diki.backbone.families import load_image_tower
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.defaults import BACKBONE

CHECKS = [
    "one_pass",
    "training_step",
    "adapter_step",
    "learn_ridge",
    "learn",
    "from_files",
    "start",
]
CHECKS += ["many_tasks", "serve", "backbones"]
CPU_CHECKS = ["int8", "exports", "engines"]
SMALL_SHAPE = {"hidden_size": 384, "num_attention_heads": 6}


class Checks:
    def __init__(self, given):
        self.work, self.rounds, self.backbone = given.work, given.rounds, given.backbone
        self.data = given.data
        self.eurosat = given.data / "mini/eurosat"
        self.hardware = Hardware.choose(given.device, given.precision)
        self.options = {"device": str(self.hardware.device), "precision": self.hardware.precision}
        self.flags = [f"--{name}={value}" for name, value in self.options.items()]
        self.jpeg_count = given.jpegs

    def one_pass(self):
        return {f: peers.one_pass(self.random(f), self.rounds) for f in ("siglip", "clip")}

    def training_step(self):
        return {"siglip": peers.training_step(self.random("siglip"), self.rounds)}

    def adapter_step(self):
        return peers.adapter_step(self.random("dinov2"), self.rounds)

    def learn_ridge(self):
        return self.learn("ridge")

    def learn(self, method="diki-plus"):
        """The command from start to finish, in seconds and in single passes over its images."""
        shutil.rmtree(self.work / method, ignore_errors=True)
        command = [*DIKI, "learn", self.work / method, self.eurosat / "train", *self.flags]
        command += ["--method", method, "--backbone", self.backbone]
        command += ["--template", "a centered satellite photo of {}."]
        before = self.pass_rates([self.backbone])[self.backbone]
        seconds, peak = run_measured(command)
        rate = (before + self.pass_rates([self.backbone])[self.backbone]) / 2
        images = Bank.open(self.work / method).tasks()[0].images
        passes = seconds * rate / images
        return {"images": images, "seconds": seconds, "passes": passes, "peak_memory_mb": peak}

    def from_files(self):
        files = sorted((self.data / "mini/pets/test").glob("*/*.jpg"))[::9][:32]
        bank = Bank.open(self.work / "ridge", **self.options)
        return engines.from_files(bank, files, 3 * self.rounds)

    def backbones(self):
        """The accuracy of the first, in fp32 like these, is part of the check `int8`."""
        found = {self.backbone: {}}
        for name in fidelity.BACKBONES:
            found[name] = fidelity.by_backbone(self.data, self.work, name)
        for name, rate in self.pass_rates(list(found)).items():
            checkpoint = Checkpoint.find(name)
            download = sum(file.stat().st_size for file in checkpoint.folder.glob("*.safetensors"))
            tower = load_image_tower(checkpoint, self.hardware.dtype)
            weights = sum(tensor.numel() for tensor in tower.parameters())
            found[name] |= {"rate": rate, "download_mb": download / 1e6, "millions": weights / 1e6}
        return found

    def int8(self):
        return fidelity.int8(self.data, self.work, self.backbone)

    def exports(self):
        return fidelity.exports(self.data, self.work, self.backbone)

    def engines(self):
        images = sorted(self.data.glob("[hm]*/*/train/*/*"))
        chosen = random.Random(0).sample(images, 2 * engines.CALIBRATION_IMAGES)
        return engines.one_pass(self.backbone, chosen, self.work, self.rounds)

    def start(self):
        """Each in a new process."""
        image = self.test_images(1)[0]
        commands = {
            "--help": [*DIKI, "--help"],
            "tasks": [*DIKI, "tasks", self.work / "ridge"],
            "import torch": [sys.executable, "-c", "import torch"],
            "predict, ridge": [*DIKI, "predict", self.work / "ridge", image, *self.flags],
            "predict, diki-plus": [*DIKI, "predict", self.work / "diki-plus", image, *self.flags],
        }
        rounds = [list(map(run_measured, commands.values())) for _ in range(self.rounds)]
        return {
            name: {"seconds": seconds, "peak_memory_mb": peak}
            for name, (seconds, peak) in zip(commands, np.median(rounds, axis=0), strict=True)
        }

    def many_tasks(self):
        """100 copies of a task, so that every image is also contested between two of them."""
        many = shutil.copytree(self.work / "ridge", self.work / "many", dirs_exist_ok=True)
        for number in range(99):
            shutil.copy(many / "tasks/eurosat.safetensors", many / f"tasks/{number}.safetensors")
        images = self.test_images(self.hardware.batch_size)
        banks = {1: self.work / "ridge", 100: many}
        banks = {count: Bank.open(path, **self.options) for count, path in banks.items()}
        jobs = {count: lambda bank=bank: bank.predict(images) for count, bank in banks.items()}
        seconds = peers.median_seconds(jobs, self.rounds)
        return {"seconds": seconds, "ratio": seconds[100] / seconds[1]}

    def serve(self):
        """16 clients that each send one image at a time, against one call of the library."""
        images = [path.read_bytes() for path in self.test_images(4 * self.hardware.batch_size)]
        bank, answers, memory = Bank.open(self.work / "ridge", **self.options), [], []
        command = [*DIKI, "serve", bank.path, "--port", "0", *self.flags]
        server = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
        address = next(line for line in server.stderr if "Serving" in line).split()[-1]
        client = httpx.Client(base_url=address, timeout=600, trust_env=False)

        def ask(image):
            return client.post("/predict", files={"images": image}).raise_for_status().json()[0]

        def over_http():
            with ThreadPoolExecutor(16) as pool:
                answers.append([row["label"] for row in pool.map(ask, images)])
            memory.append(server.memory_info().rss // 2**20)

        def in_library():
            answers.append([found.label for found in bank.predict(images)])

        try:
            seconds = peers.median_seconds({"server": over_http, "library": in_library}, 3)
        finally:
            server.terminate()
        return {
            "rates": {name: len(images) / taken for name, taken in seconds.items()},
            "ratio": seconds["library"] / seconds["server"],
            "same_answers": all(labels == answers[0] for labels in answers),
            "memory_mb_by_round": memory,
        }

    def jpegs(self):
        """For a GPU: images a second in the second epoch of `learn`, from files of 500 × 375."""
        for number in range(self.jpeg_count):
            bands = [Image.effect_noise((50, 38), 60) for _ in "RGB"]
            Image.merge("RGB", bands).resize((500, 375)).save(encoded := io.BytesIO(), "JPEG")
            (folder := self.work / f"photos/{number % 100}").mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.jpg").write_bytes(encoded.getvalue())
        moments = []

        def note(stage, done, total):
            if stage == "Training" and done in (total // 2, total):
                moments.append(time.perf_counter())

        report = self.new_bank("jpegs").learn(self.work / "photos", epochs=2, progress=note)
        trained = 2 * report.images  # in one epoch, since two folds train on each
        return {"rate": trained / (moments[1] - moments[0])}

    def pass_rates(self, names):
        """Images a second, for each of those backbones."""
        jobs = {}
        for name in names:
            backbone = Backbone.load(name, self.hardware)
            jobs[name] = partial(frozen_pass, backbone.inference, peers.random_pixels(backbone))
        seconds = peers.median_seconds(jobs, self.rounds)
        return {name: self.hardware.batch_size / taken for name, taken in seconds.items()}

    def new_bank(self, name):
        """With both towers and the tokenizer loaded."""
        shutil.rmtree(self.work / name, ignore_errors=True)
        bank = Bank.create(self.work / name, backbone=self.backbone, **self.options)
        bank.predict(Image.new("RGB", (8, 8)), labels=["night"])
        return bank

    def test_images(self, count):
        paths = sorted((self.eurosat / "test").glob("*/*"))
        return [paths[number * 37 % len(paths)] for number in range(count)]

    def random(self, family):
        from transformers import AutoConfig, AutoModel

        folder = self.work / f"random-{family}"
        if not folder.exists():
            shape = SMALL_SHAPE if family == "dinov2" else {"vision_config": {"patch_size": 16}}
            config = AutoConfig.for_model(family, **shape)
            AutoModel.from_config(config).save_pretrained(folder)
            (folder / "preprocessor_config.json").write_text("{}")
        return Backbone.load(folder, self.hardware)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument(
        "checks", nargs="*", help=f"any of: {', '.join(CHECKS + CPU_CHECKS)}, jpegs"
    )
    parser.add_argument("--backbone", default=BACKBONE)
    parser.add_argument("--device")
    parser.add_argument("--precision")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--jpegs", type=int, default=20_000)
    parser.add_argument("--no-record", action="store_true", help="print the figures only")
    checks = Checks(given := parser.parse_args())
    kind = checks.hardware.device.type
    for name in given.checks or CHECKS + {"cpu": CPU_CHECKS, "cuda": ["jpegs"]}.get(kind, []):
        figures = alone(getattr(checks, name))
        if given.no_record:
            print(name, checks.hardware, json.dumps(figures), flush=True)
        else:
            record(f"speed-{kind}-{checks.hardware.precision}", name, figures, checks.hardware)


if __name__ == "__main__":
    main()
