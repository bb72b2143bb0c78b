"""Print the lowest release of each dependency that pyproject.toml allows, as pip's constraints."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = (its for name, its in project["optional-dependencies"].items() if name != "dev")
for requirement in (*project["dependencies"], *(each for its in extras for each in its)):
    name, lowest = requirement.split(">=")
    print(f"{name}=={lowest}")
