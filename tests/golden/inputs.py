"""Generate the inputs of the golden files. They are committed, since random streams change between NumPy releases."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse


def write_csv(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_csv(path, index=False, **options)


def generate_mixed_table(rng, row_count, towns, first_day):
    """Return a table with a column of every type, with missing values, and a target for every kind of loss."""
    area = rng.uniform(30, 200, row_count).round(1)
    town = rng.integers(len(towns), size=row_count)
    sold = pd.Timestamp(first_day) + pd.to_timedelta(rng.integers(900 * 24, size=row_count), "h")
    words = ["sea", "view", "quiet", "garden", "old", "roof", "bright", "small", "new", "kitchen"]
    score = (area - 115) / 50 + town / 2 - 0.5 + rng.normal(size=row_count) / 2
    table = pd.DataFrame(
        {
            "id": np.arange(row_count) + 1000,
            "area": area,
            "rent": [f"${value:,}" for value in rng.integers(500, 3000, row_count)],
            "share": [f"{value}%" for value in rng.integers(100, size=row_count)],
            "mass": [f"{value} kg" for value in rng.integers(1, 90, row_count)],
            "town": np.array(towns)[town],
            "lift": rng.choice(["yes", "no"], row_count),
            "sold": sold.strftime("%Y-%m-%d %H:%M"),
            "listed": sold.strftime("%d/%m/%Y"),
            "start": [f"{hour:02}:30" for hour in rng.integers(6, 12, row_count)],
            "advert": [" ".join(rng.choice(words, 4)) for _ in range(row_count)],
        }
    )
    for name in ("area", "town", "lift", "sold", "advert"):
        table[name] = table[name].mask(rng.random(row_count) < 0.08)
    return table.assign(y=(100 + 20 * score).round(2))


def generate_numeric_table(rng, row_count):
    """Return columns for row weights, offsets and exposures, and a target for every kind of loss."""
    features = rng.normal(size=(row_count, 3)).round(2)
    score = features @ [1, -0.5, 0.25]
    years = rng.choice([0.5, 1, 2], row_count)  # their logarithms have the same bits on every processor
    return {
        **dict(zip("abc", features.T, strict=True)),
        "weight": rng.integers(1, 50, row_count),
        "base": rng.integers(-4, 5, row_count) / 8,
        "years": years,
        "y": (10 + score + rng.normal(size=row_count) / 2).round(2),
        "label": np.where(score + rng.logistic(size=row_count) > 0, "spam", "ham"),
        "grade": np.array(["low", "mid", "top"])[np.digitize(score + rng.normal(size=row_count), [-0.7, 0.7])],
        "count": rng.poisson(years * np.exp(score / 2)),
        "claimed": (rng.random(row_count) < 0.2 * years * np.exp(score / 4)) * 1,
        "rate": rng.poisson(50 * np.exp(score / 2)) / 10**5,
        "cost": (1000 * rng.gamma(4, np.exp(score / 2))).round(1),
        "spiky": np.where(np.arange(row_count) % 50 == 7, 10**6, (10 + score).round(2)),
    }


def write_arrays(directory, rng):
    dense = rng.normal(size=(120, 4)).round(2)
    np.savez_compressed(directory / "dense.npz", X=dense, y=(dense @ [2, -1, 0, 1] + rng.normal(size=120)).round(2))
    tall = rng.integers(-9, 10, (2000, 4), dtype=np.int8)
    labels = tall @ [2, -1, 0, 1] + 8 * rng.logistic(size=2000) > 0
    np.savez_compressed(directory / "tall.npz", X=tall, y=labels.astype(np.int8))
    wide = sparse.random_array((1500, 1100), density=0.004, rng=rng, data_sampler=lambda size: np.ones(size)).tocsr()
    labels = wide @ rng.normal(size=1100) + rng.logistic(size=1500) / 2 > 0
    lines = [
        " ".join([str(2 * int(label) - 1), *(f"{index + 1}:1" for index in sorted(indices))])
        for label, indices in zip(labels, wide.tolil().rows, strict=True)
    ]
    (directory / "wide.svm").write_text("\n".join(lines) + "\n")
    (directory / "wide_new.svm").write_text("\n".join(lines[:20]) + "\n")
    stream = rng.integers(10, size=(8000, 5))
    noisy = stream @ [1, -1, 2, 0, 1] + rng.integers(3, size=8000)
    columns = {**dict(zip("abcde", stream.T, strict=True)), "y": noisy}
    write_csv(directory / "stream.csv.gz", columns, compression={"method": "gzip", "mtime": 0})
    users = [f"u{index % 20_050}" for index in range(21_000)]
    columns = {"user": users, "y": np.arange(21_000) % 7}
    write_csv(directory / "users.csv.xz", columns)
    write_csv(directory / "users_new.csv", {"user": [*users[:15], "stranger"], "y": np.arange(16) % 7})


def write_version_dependent_tables(directory, rng):
    """Write tables that format 1 reads differently from later formats. Each has one such column, beside ``x``."""
    row_count = 60
    index = np.arange(row_count)
    x = rng.normal(size=row_count).round(2)
    y = (x + index % 6 + index / 20).round(2)
    kilograms = rng.uniform(1, 3, row_count).round(1)
    months = pd.date_range("2018-01", periods=row_count, freq="MS")
    born = pd.Timestamp("1940-01-01") + pd.to_timedelta(rng.integers(60 * 365, size=row_count), "D")
    seconds = rng.integers(60, 3599, row_count)

    def repeat(*values):
        return [values[position % len(values)] for position in index]

    columns = {
        "units": {"weight": [f"{value}kg" for value in kilograms]},
        "two_units": {
            "rate": [f"{value} {'km/kg' if row % 12 == 3 else 'kmpl'}" for row, value in enumerate(kilograms)]
        },
        "amounts": {"sales_to_date": rng.integers(26_000, 50_000, row_count)},
        "postcodes": {"zip": repeat("00501", "02116", "07030", "10001", "60614", "94110")},
        "zones": {"ZoneID": repeat(4, 17, 48, 90, 132, 230)},
        "long_integers": {"account": repeat(*(2**60 + 4096 * step for step in range(6)))},
        "genotypes": {"genotype": repeat("AA", "Aa", "aa")},
        "mixed_case_codes": {"code": repeat("aB3x", "Ab3X", "q9Zz")},
        "regions": {"region": repeat("NA", "EU", "APAC", "")},
        "repeated_id": {"id": np.minimum(index, row_count - 2)},
        "one_week": {"day": repeat(*(f"2024-01-0{day}" for day in range(1, 8)))},
        "months": {"month": months.strftime("%Y-%m")},
        "month_names": {"month": months.strftime("%b %Y")},
        "quarters": {"quarter": [f"{month.year}-Q{month.quarter}" for month in months]},
        "births": {"born": born.strftime("%m/%d/%y")},
        "offsets": {"time": [f"2021-03-{row % 28 + 1:02}T{row % 24:02}:30:00+09:00" for row in index]},
        "durations": {"duration": [f"00:{value // 60:02}:{value % 60:02}" for value in seconds]},
    }
    for name, column in columns.items():
        write_csv(directory / f"{name}.csv", column | {"x": x, "y": y})
    write_csv(
        directory / "one_week_new.csv", {"day": ["2024-01-03", "2024-06-03", "2019-01-01"], "x": x[:3], "y": y[:3]}
    )
    write_csv(directory / "region_target.csv", {"x": x, "y": repeat("NA", "EU", "APAC")})
    write_csv(directory / "row_numbers.data", {"1": index + 1, "2": x, "3": y}, header=False)
    write_csv(
        directory / "brands.csv", {"brand": ["BP", "Esso", "Shell", "Total"], "x": [9, 7, 8, 3], "y": [18, 14, 17, 6]}
    )
    write_csv(directory / "commas.csv", {"kg": kilograms, "x": x, "y": y}, sep=";", decimal=",")

    table = pd.DataFrame({"x": x, "y": y})
    table.assign(store=pd.Categorical(repeat(1, 2, 3, 4, 5, 6))).to_parquet(directory / "stores.parquet")
    table.assign(store=pd.Categorical(repeat(*"123456"))).to_parquet(directory / "digit_levels.parquet")
    hours = pd.date_range("2021-01-01", periods=row_count, freq="5h", tz="America/New_York")
    table.assign(time=hours).to_parquet(directory / "zoned.parquet")
    table.astype("float32").to_parquet(directory / "float32.parquet")
    table.assign(user=[{"age": int(row % 9)} for row in index]).to_json(
        directory / "nested.jsonl", orient="records", lines=True
    )

    for position, name in enumerate(["tree/a.csv", "tree/2023/b.csv", "tree/2024/01/c.csv"]):
        combined = columns["postcodes"] | columns["genotypes"] | columns["regions"] | columns["units"]
        write_csv(directory / name, table.assign(**combined)[20 * position : 20 * (position + 1)])
    partitioned = pa.table({"x": x, "region": repeat("north", "south"), "y": y})
    pq.write_to_dataset(partitioned, directory / "lake", partition_cols=["region"], basename_template="part{i}.parquet")

    def write_workbook(name, header, cells, merged_ranges=()):
        workbook = openpyxl.Workbook()
        workbook.active.append([header, "x", "y"])
        for row in zip(cells, x, y, strict=True):
            workbook.active.append(row)
        for merged_range in merged_ranges:
            workbook.active.merge_cells(merged_range)
        workbook.save(directory / name)

    write_workbook("merged.xlsx", "site", [{0: "north", 30: "south"}.get(row) for row in index], ["A2:A31", "A32:A61"])
    write_workbook("error_cell.xlsx", "ratio", ["#DIV/0!", *kilograms[1:]])
    write_workbook("durations.xlsx", "duration", [datetime.timedelta(seconds=40 * int(value)) for value in seconds])


def write_inputs(directory):
    rng = np.random.default_rng(0)
    towns = ["Oslo", "Bergen", "oslo", "Tromsø"]
    write_csv(directory / "mixed.csv", generate_mixed_table(rng, 200, towns, "2020-01-01"))
    write_csv(directory / "mixed_new.csv", generate_mixed_table(rng, 30, [*towns, "Bodø"], "2022-01-01"))
    write_csv(directory / "numeric.csv", generate_numeric_table(rng, 300))
    write_csv(directory / "numeric_new.csv", generate_numeric_table(rng, 30))
    write_arrays(directory, rng)
    write_version_dependent_tables(directory, rng)
