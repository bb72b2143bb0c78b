import pytest
import tiny

from diki.backbone.hardware import Hardware
from diki.bench.protocol import load_protocol
from diki.bench.runner import Bench

PROTOCOL = """
tasks = [{ name = "cold", data = "cold" }, { name = "warm", data = "warm" }]

[settings]
diki = { epochs = 3, images_per_step = 8, learning_rate = 10 }
diki-auto = { epochs = 6, images_per_step = 8 }
interference = { epochs = 3, images_per_step = 8 }
diki-plus = { epochs = 2 }
prompts = { epochs = 3, images_per_step = 8, learning_rate = 0.03 }
l2p = { length = 16, epochs = 6, learning_rate = 0.01 }
s-prompts = { length = 16, epochs = 6, learning_rate = 0.01 }
cil = { epochs = 4, images_per_step = 8, learning_rate = 0.03 }
rail = { hidden = 200 }
lwf-vr = { sentences = 6 }
icarl = { memory = 8 }
zscl = { reference_images = "plants/train" }
zscl-star = { reference_images = "plants/train" }
studies = { shrink = true }

[settings.finetuning]
iterations = 12
images_per_step = 8
learning_rate = 3e-4
warm_up = 2
average_every = 2
"""


@pytest.fixture
def protocol(tmp_path):
    """The file of a protocol with two tasks of `data`, and short schedules."""
    (tmp_path / "toy.toml").write_text(PROTOCOL)
    return tmp_path / "toy.toml"


@pytest.fixture
def new_bench(protocol, data, siglip, tmp_path):
    def make(out="out", backbone=siglip, hardware=None, **options):
        chosen, hardware = load_protocol(str(protocol)), hardware or Hardware.choose(**tiny.FP32)
        return Bench(chosen, data, tmp_path / out, hardware, backbone=str(backbone), **options)

    return make


@pytest.fixture
def bench_cli(cli, data, siglip, tmp_path):
    """`diki bench ...` on the toy data and the tiny SigLIP."""
    return lambda *words: cli(
        "bench", *words, "--data", data, "--out", tmp_path / "out", "--backbone", siglip
    )
