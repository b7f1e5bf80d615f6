import gc
import statistics
import time


def median_ms(*calls, rounds):
    """Time each call on rounds 0, 1, 2 and so on. The calls take turns, so that noise falls on all alike."""
    times = [[] for _ in calls]
    gc.collect()
    for number in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call(number)
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) * 1e3 for taken in times]


def table(title, header, rows):
    print(f"\n## {title}\n")
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print(
            "| "
            + " | ".join(
                f"{cell:,.3g}"
                if isinstance(cell, float) and cell < 100
                else f"{cell:,.0f}"
                if isinstance(cell, float)
                else str(cell)
                for cell in row
            )
            + " |",
            flush=True,
        )
