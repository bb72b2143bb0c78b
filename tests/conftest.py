import json
import os
import shutil
import sys
import tempfile
from typing import NamedTuple

import numpy as np
import pytest
import tiny
import torch
from huggingface_hub import constants
from tiny import FP32

from diki import Bank
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.cli import main
from diki.data.images import decode, digest
from diki.defaults import BACKBONE

torch.set_num_threads(1)  # tiny models gain nothing from more, and stall on a busy machine
ASSETS = tempfile.TemporaryDirectory()  # so that tiny models' fingerprints stay out of the cache
os.environ["HF_ASSETS_CACHE"] = ASSETS.name


def pytest_addoption(parser):
    parser.addoption("--firefox", action="store_true", help="Test the pages in Firefox.")
    parser.addoption("--proxy", action="store_true", help="Test the pages behind nginx, with TLS.")


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """The folder of a tiny SigLIP."""
    return tiny.save_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return tiny.save_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return tiny.save_vit(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    return tiny.save_dinov2(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture(scope="session", params=["siglip", "clip"])
def backbone(request):
    return Backbone.load(request.getfixturevalue(request.param), Hardware.choose(**FP32))


@pytest.fixture(scope="session")
def real_backbone():
    return Backbone.load(BACKBONE, Hardware.choose(**FP32))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """`<domain>/train` and `<domain>/test`, in class folders, for each domain of `tiny`."""
    root = tmp_path_factory.mktemp("data")
    for domain in tiny.DOMAINS:
        tiny.write_folders(root / domain / "train", tiny.pairs(domain, 10, seed=0))
        tiny.write_folders(root / domain / "test", tiny.pairs(domain, 5, seed=1))
    return root


@pytest.fixture(scope="session", autouse=True)
def always_trained():
    """Every task of diki-plus gets a branch, so that the tests of other things meet one."""
    with tiny.always_trained():
        yield


@pytest.fixture
def as_shipped(monkeypatch):
    """Training is as long as a user's, and only where it pays."""
    for each in tiny.SHIPPED:
        monkeypatch.setattr(*each)


@pytest.fixture
def empty_bank(tmp_path, siglip):
    return Bank.create(tmp_path / "bank", backbone=siglip, **FP32)


@pytest.fixture(scope="session")
def taught_once(tmp_path_factory, siglip, data):
    bank = Bank.create(tmp_path_factory.mktemp("taught"), backbone=siglip, **FP32)
    bank.learn(data / "warm")
    bank.learn(data / "cold", method="ridge")
    return bank.path


@pytest.fixture
def bank(tmp_path, taught_once):
    """A bank of its own for each test, with `warm` (diki-plus) and `cold` (ridge)."""
    return Bank.open(shutil.copytree(taught_once, tmp_path / "taught"), **FP32)


@pytest.fixture
def stored_backbone(monkeypatch):
    """The hub's cache holds only the tiny model that the banks in `formats/` were made on."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tiny.FORMATS / "hub"))


@pytest.fixture
def format_2(tmp_path, stored_backbone):
    """Opens a bank of format 2 whose task `cold` has whole paths, to its images in some folder."""

    def with_images_in(folder):
        bank = Bank.open(shutil.copytree(tiny.FORMATS / "bank-2", tmp_path / "old"), **FP32)
        view = Backbone.load(tiny.stored(bank, "cold")[0]["backbone"]["id"]).preprocessing
        files = tiny.write_folders(folder, tiny.pairs("cold", 8)).glob("*/*")
        paths = {digest(decode(file, view).pixels): str(file) for file in files}

        def named(header, arrays):
            names = json.dumps([[paths[each]] for each in arrays["examples.digests"].tolist()])
            arrays["examples.names"] = np.frombuffer(names.encode("utf-32-le"), "<i4")
            arrays["examples.sizes"] = np.full((len(paths), 2), 40)

        tiny.rewrite(bank, "cold", named)
        return bank

    return with_images_in


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process. An exception that would be a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["diki", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Run(stop.value.code, *capsys.readouterr())

    return run
