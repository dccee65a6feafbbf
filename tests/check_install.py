"""Train and predict with the installed command. `make wheel` runs this beside the example files, without pytest."""

import csv
import datetime
import math
import subprocess
import sys
import sysconfig
from pathlib import Path


def run_command(*arguments):
    """Return the standard output of ``schuss``, which must succeed."""
    return subprocess.check_output([Path(sysconfig.get_path("scripts"), "schuss"), *arguments], text=True)


def train_and_predict(training_file, target, new_file, *options):
    run_command("train", training_file, "--target", target, "-o", "model.schuss", *options)
    _, *rows = csv.reader(run_command("predict", "model.schuss", new_file).splitlines())
    return [float(row[-1]) for row in rows]


def check_houses():
    prices = train_and_predict("houses.csv", "price", "new_houses.csv")
    assert len(prices) == 5, prices
    assert all(50_000 < price < 1_000_000 for price in prices), prices


def check_dates(date_format, *options):
    """Sales grow by 1 a day and are 50 higher on Saturdays."""
    days = [datetime.date(2023, 1, 1) + datetime.timedelta(days=index) for index in range(730)]
    sales = [index + 50 * (day.weekday() == 5) for index, day in enumerate(days)]
    lines = [f"{day:{date_format}},{amount}\n" for day, amount in zip(days, sales, strict=True)]
    Path("sales.csv").write_text("".join(["day,sales\n", *lines]))
    predictions = train_and_predict("sales.csv", "sales", "sales.csv", *options)
    assert math.dist(predictions, sales) / math.sqrt(len(sales)) < 1, predictions[:10]


if __name__ == "__main__":
    check_houses()
    check_dates("%d %b %Y")
    check_dates("%d_%m_%Y", "--date-format", "%d_%m_%Y")
    print(f"The wheel trains and predicts on Python {sys.version.split()[0]}.")
