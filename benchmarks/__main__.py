"""Run digits and the baselines alternately, and print medians, ranges and ratios."""

import argparse
from pathlib import Path

from benchmarks.cases import build_cases, format_table, run_case


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    case_names = ", ".join(build_cases(image_directory=Path()))
    parser.add_argument("names", nargs="*", metavar="CASE", help=case_names)
    parser.add_argument("--gpu", action="store_true", help="the GPU cases, with graph replay")
    parser.add_argument("--rounds", type=int, help="the number of runs of each runner")
    parser.add_argument("--epochs", type=int, default=0, help="for mlp, lenet and cnn")
    parser.add_argument(
        "--images",
        "--pictures",
        type=Path,
        help="for cifar10 and transfer: a directory with train and test",
    )
    parser.add_argument("--tutorials", action="store_true", help="add the DataLoader scripts")
    parser.add_argument("--seed", type=int, default=100, help="of the first round")
    options = parser.parse_args()
    cases = build_cases(options.gpu, options.epochs, options.images, options.tutorials)
    if unknown := set(options.names) - cases.keys():
        parser.error(f"unknown case: {', '.join(unknown)}")
    for name in options.names or cases:
        results = run_case(cases[name], options.rounds, options.seed)
        print("", format_table(name, cases[name], results), sep="\n", flush=True)


if __name__ == "__main__":
    main()
