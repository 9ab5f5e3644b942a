"""How the benchmarks print a set of times."""

from statistics import median


def show(name, seconds):
    print(
        f"{name:<55}median {1000 * median(seconds):6.0f} ms, slowest {1000 * max(seconds):6.0f} ms, n = {len(seconds)}"
    )
