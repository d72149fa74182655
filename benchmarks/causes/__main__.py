"""python -m benchmarks.causes reports|luck|time"""

import argparse

from benchmarks.causes import luck, reports, timing


def explained(batch: int | None, seed: int) -> None:
    print(f"| Reference | {' | '.join(reports.FORMS)} |\n{'|---' * (len(reports.FORMS) + 1)}|")
    for reference in reports.REFERENCES:
        cells = []
        for form in reports.FORMS:
            put = [each for each in reports.REPORTS if each.can_be_put(reference, form) and batch in (None, each.batch)]
            named = sum(each.is_explained_by(each.verdict(reference, form, seed)) for each in put)
            cells.append(f"{named} of {len(put)}")
        print(f"| {reference} | {' | '.join(cells)} |", flush=True)


def invented(count: int, seed: int) -> None:
    for form in luck.FORMS:
        named = [slugs for slugs in luck.named_causes(form, count, seed) if slugs]
        print(f"{form}: {len(named)} of {count} random wrong numbers got a cause {named}", flush=True)


def times() -> None:
    list(timing.timings(3, 4))  # the first call loads code
    for shape in ((9, 5), (256, 1000)):
        for case, seconds, processor_seconds, found in timing.timings(*shape):
            print(f"{shape[0]}x{shape[1]}, {case}: {seconds:.2f} s, {processor_seconds:.2f} s of processor ({found})")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("what", choices=["reports", "luck", "time"])
parser.add_argument("--batch", type=int, help="of the reports; default: all")
parser.add_argument("--count", type=int, default=50, help="of random wrong numbers in each form")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
if arguments.what == "reports":
    explained(arguments.batch, arguments.seed)
elif arguments.what == "luck":
    invented(arguments.count, arguments.seed)
else:
    times()
