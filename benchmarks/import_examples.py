"""How many of the launch scripts in a checkout of verl or EasyR1 `mm-rl import` takes."""

import argparse
import re
from pathlib import Path

from mm_rl.errors import InputError
from mm_rl.importers.formats import import_recipe

LAUNCH = re.compile(r"(?m)^[^#\n]*(main_ppo|verl\.trainer\.main\b)")
UNSET_PATH = re.compile(r"needs \$(\w*(?:PATH|DIR|HOME|FILES?|ROOT|CKPT|MODEL)\w*), which is not set", re.IGNORECASE)


def refusal(script: Path) -> str | None:
    """Each path variable that the script needs gets a made-up value."""
    environment = {"DEVICE": "gpu", "HOME": "/home/user", "PWD": "/project"}
    while True:
        try:
            import_recipe(script, environment=environment)
            return None
        except InputError as error:
            if not (unset := set(UNSET_PATH.findall(str(error))) - environment.keys()):
                return str(error)
            environment |= {name: f"/paths/{name.lower()}" for name in unset}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path)
    scripts = [path for path in sorted(parser.parse_args().examples.rglob("*.sh")) if LAUNCH.search(path.read_text())]
    refusals = list(filter(None, map(refusal, scripts)))
    print(*refusals, f"{len(scripts) - len(refusals)} of {len(scripts)} import.", sep="\n")


if __name__ == "__main__":
    main()
