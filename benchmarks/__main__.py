"""Race stagein against the tools it replaces, and write bench.json, bench.md and bench.svg."""

import argparse
import compileall
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import chart, report
from benchmarks.cases import CASES
from benchmarks.lab import Lab
from benchmarks.measure import BenchmarkError
from tests.support.command import SCRIPTS
from tests.support.environment import isolate
from tests.support.trees import CHECKOUT


def parse() -> argparse.Namespace:
    cases = "\n".join(f"  {name:14}{case.__doc__}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"cases:\n{cases}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    scratch = os.environ.get("STAGEIN_BENCH_DIR") or Path(tempfile.gettempdir(), "stagein-bench")
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="all by default; other cases' results are kept")
    add("--runs", type=int, help="turns of each race (3, or 1 where nothing is raced)")
    add("--scale", type=float, default=1, help="multiply every size and count by this")
    add("--prepare", action="store_true", help="only generate and upload the inputs")
    add("--scratch", type=Path, default=scratch, help="STAGEIN_BENCH_DIR; a full run needs 65 GB")
    add("--out", type=Path, help="docs/ at full scale, and a folder in the scratch otherwise")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    args.scratch = args.scratch.resolve()
    usual = CHECKOUT / "docs" if args.scale == 1 else args.scratch / f"results-{args.scale:g}"
    args.out = args.out or usual
    return args


def record(out: Path, name: str, result: dict[str, object]) -> None:
    merged = report.load(out / "bench.json") | {name: result | {"machine": report.machine()}}
    results = {case: merged[case] for case in CASES if case in merged}
    out.mkdir(parents=True, exist_ok=True)
    report.save(out / "bench.json", results)
    (out / "bench.md").write_text(report.markdown(results))
    chart.draw(results, out / "bench.svg")


def main() -> int:
    """A missed target is reported. Only a case that cannot run, or a wrong result, fails."""
    args = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    isolate(args.scratch / "home")
    os.environ["PATH"] = f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"
    compileall.compile_dir(CHECKOUT / "stagein", quiet=1)  # as an installed copy is
    failed = []
    for name in args.cases or CASES:
        print(f"{name}: {CASES[name].__doc__}", flush=True)
        start = time.monotonic()
        try:
            with Lab(args.scratch, args.scale) as lab:
                race = CASES[name](lab)
                if not args.prepare:
                    result = race.run(lab.work, lab.patience, args.runs)
                    record(args.out, name, result)
                    print(f"\n{report.section(result)}")
        except BenchmarkError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed.append(name)
        except KeyboardInterrupt:
            print(f"Stopped. The finished cases are in {args.out}", file=sys.stderr)
            return 130
        print(f"{name} took {time.monotonic() - start:.0f} s\n", flush=True)
    if failed:
        print(f"Not measured: {', '.join(failed)}", file=sys.stderr)
    elif not args.prepare:
        print(f"The results are in {args.out}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
