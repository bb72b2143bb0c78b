"""Install diki into a new environment outside the checkout, and use it there.

    python tests/check_install.py REQUIREMENT...

Give a wheel or a git URL, and any releases to hold its dependencies to.
"""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import tiny

from diki.bench.protocol import load_protocol


def check(folder, requirements):
    venv.create(folder / "env", with_pip=True)
    pip = [folder / "env/bin/pip", "install", "--quiet"]
    subprocess.run([*pip, *requirements], check=True)
    assert any(folder.glob("env/lib/*/site-packages/diki/py.typed"))
    assert any(folder.glob("env/lib/*/site-packages/diki/serve/static/teach/main.js"))

    def diki(command, code=0):
        words = [folder / "env/bin/diki", *command.split()]
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
        assert done.returncode == code, f"diki {command}\n{done.stderr}"
        return done.stderr if code else done.stdout

    tiny.save_siglip(folder / "model")
    for task, domain in zip(load_protocol("micro").tasks, tiny.DOMAINS, strict=True):
        for seed, split in enumerate(("train", "test")):
            tiny.write_folders(folder / "data" / task.name / split, tiny.pairs(domain, 6, seed))

    assert "Zero-shot is intact" in diki("demo --backbone model")
    diki("learn bank data/food --backbone model")
    rows = diki("predict bank data/food/test/blue --format jsonl").splitlines()
    assert {json.loads(row)["label"] for row in rows} == {"blue"}
    diki("bench run micro --method ridge --data data --out runs --backbone model")
    assert "report.html" in diki("bench report runs")
    assert "mtil-fs" in diki("bench list")
    assert "pip install" in diki("serve bank", code=1)
    assert "pip install" in diki("export bank food food.onnx", code=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary), sys.argv[1:])
    print("The installed package works.")
