"""Time contenders side by side, and print Markdown tables."""

import gc
import statistics
import time


def median_ms(*calls, rounds, in_a_row=1, clock=time.process_time):
    """Time each call on rounds 0, 1, 2 and so on. The calls take turns, so that noise falls on all alike.

    The default clock is processor time, which leaves out waiting for a core on a shared machine.
    """
    times = [[] for _ in calls]
    gc.collect()
    for first in range(0, rounds, in_a_row):
        for call, taken in zip(calls, times, strict=True):
            for number in range(first, min(first + in_a_row, rounds)):
                start = clock()
                call(number)
                taken.append(clock() - start)
    return [statistics.median(taken) * 1e3 for taken in times]


def medians(*measures, rounds):
    """The same for calls that measure themselves. Each gives several figures, and gets the median of each."""
    runs = [[measure() for measure in measures] for _ in range(rounds)]
    return [[statistics.median(figure) for figure in zip(*own, strict=True)] for own in zip(*runs, strict=True)]


def table(title, header, rows):
    print(f"\n## {title}\n")
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(shown, row)) + " |", flush=True)


def shown(cell):
    if isinstance(cell, float):
        return f"{cell:.3g}" if cell < 100 else f"{cell:,.0f}"
    return str(cell)
