#!/usr/bin/env python3
"""Check gputrace against this host's GPU, print a table and save the JSON reports."""

import argparse
import json
import sys
import traceback
from pathlib import Path

sys.dont_write_bytecode = True

import driver_checks  # noqa: E402
import torch_checks  # noqa: E402
from gpu_host import FAIL, SKIPPED, Host, Skip  # noqa: E402

CHECKS = driver_checks.CHECKS + torch_checks.CHECKS


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [check.__name__ for check in CHECKS]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(names)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-check-reports"), metavar="DIRECTORY")
    parser.add_argument("--no-sudo", action="store_true", help="never try `sudo -n` for root")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no check named {', '.join(sorted(unknown))}")
    return options


def run(check, host):
    host.check_name = check.__name__
    try:
        verdict, finding = check(host)
    except Skip as reason:
        verdict, finding = SKIPPED, str(reason)
    except Exception as error:
        # Time on a GPU is scarce, so one broken check must not cost the others.
        traceback.print_exc()
        verdict, finding = FAIL, f"{type(error).__name__}: {error}"
    return {
        "name": check.__name__,
        "question": check.__doc__,
        "verdict": verdict,
        "finding": " ".join(finding.split()),
    }


def main():
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    host = Host(options.out.resolve(), may_sudo=not options.no_sudo)
    lines = [host.description, "", "| Check | Question | Result | Finding |", "|---|---|---|---|"]
    print(*lines, sep="\n", flush=True)
    results = []
    for check in CHECKS:
        if not options.names or check.__name__ in options.names:
            results.append(run(check, host))
            lines.append(f"| {' | '.join(results[-1].values())} |")
            print(lines[-1], flush=True)
            (options.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")
            (options.out / "results.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    verdicts = [result["verdict"] for result in results]
    counts = ", ".join(f"{verdicts.count(word)} {word}" for word in sorted(set(verdicts)))
    print(f"\n{counts}. The reports and logs are in {options.out}.")
    sys.exit(FAIL in verdicts)


if __name__ == "__main__":
    main()
