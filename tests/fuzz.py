"""`make fuzz`: any input to a parser gives a result or a clear error. Findings land in build/."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["stagein"]):
    from tests.archive.zips import read_zip, zip_seeds
    from tests.reading.parsers import PARSERS, parse_or_refuse

PARSERS["zip"] = read_zip, zip_seeds


def fuzz(name, seconds):
    parse, seeds = PARSERS[name]
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        limits = [f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=1500"]
        output = ["-verbosity=0", "-print_final_stats=1", f"-artifact_prefix=build/{name}-"]
        atheris.Setup(["fuzz", corpus, *limits, *output], lambda data: parse_or_refuse(parse, data))
        atheris.Fuzz()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parser", nargs="?", choices=PARSERS)
    parser.add_argument("--seconds", type=int, default=60, help="for each parser")
    args = parser.parse_args()
    if args.parser:
        fuzz(args.parser, args.seconds)
    # libFuzzer ends the process that it runs in, so each parser gets its own.
    command = [sys.executable, "-m", "tests.fuzz", "--seconds", str(args.seconds)]
    failed = [name for name in PARSERS if subprocess.run([*command, name], check=False).returncode]
    sys.exit(f"Findings in: {', '.join(failed)}" if failed else 0)
