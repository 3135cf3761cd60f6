"""Print constraints that pin each dependency, optional ones too, to the lowest version that it allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [group for name, group in project["optional-dependencies"].items() if name != "dev"]
for group in project["dependencies"], *extras:
    for requirement in group:
        if ">=" in requirement:
            print(re.sub(r"\[.*\]", "", requirement).replace(">=", "=="))
