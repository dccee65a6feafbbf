"""Generate houses.csv and new_houses.csv. The houses are made up: no row describes a real one.

The price is a linear function of the other columns, with the coefficients below, plus noise.
"""

import csv
from pathlib import Path

import numpy as np

DISTRICTS = {"Harbour": 35_000, "Hillside": 60_000, "Old Town": 15_000, "Riverside": 0}


def generate(rows, rng):
    """Yield the header, and then one list for each house."""
    yield ["id", "area", "lot", "quality", "built", "district", "garage", "price"]
    for number in range(1, rows + 1):
        area = round(rng.lognormal(4.8, 0.3))
        lot = round(area * rng.uniform(2, 7))
        quality = int(rng.binomial(9, 0.55)) + 1
        built = int(rng.integers(1920, 2025))
        district = str(rng.choice(list(DISTRICTS)))
        garage = rng.random() < 0.6
        price = 1_400 * area + 25 * lot + 14_000 * quality + 450 * (built - 1950) + DISTRICTS[district]
        price += 12_000 * garage + rng.normal(0, 18_000)
        recorded_lot = "" if rng.random() < 0.04 else lot
        yield [number, area, recorded_lot, quality, built, district, "yes" if garage else "no", int(round(price, -2))]


def save(name, rows):
    with open(Path(__file__).with_name(name), "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    header, *houses = generate(505, np.random.default_rng(0))
    save("houses.csv", [header, *houses[:500]])
    save("new_houses.csv", [row[:-1] for row in [header, *houses[500:]]])
