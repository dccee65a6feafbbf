"""A generated table with every kind of column, and the models of it that several test files share."""

import functools

import numpy as np
import pandas as pd

import schuss

ROW_COUNT = 1500
FAMILIES = ["linear", "additive"]
PAIRS = ["age:region", "income:age", "region:garaged"]
COLUMNS = ["age", "income", "region", "garaged"]


def generate_policies(seed, row_count=ROW_COUNT):
    """Return policies with a numeric, a count, a binary and a three-class target."""
    rng = np.random.default_rng(seed)
    age = rng.uniform(18, 80, row_count)
    income = rng.lognormal(3, 0.5, row_count)
    region = rng.choice(["north", "south", "east", "west"], row_count, p=[0.5, 0.3, 0.15, 0.05])
    garaged = rng.random(row_count) < 0.3
    exposure = rng.uniform(0.2, 1, row_count)
    score = ((age - 40) / 30) ** 2 + 0.3 * np.log(income) - 0.4 * garaged + (region == "south") * (age - 50) / 40 - 1
    cost = score + 0.3 * rng.normal(size=row_count)
    columns = {
        "age": age,
        "income": np.where(rng.random(row_count) < 0.1, np.nan, income),
        "region": region,
        "garaged": garaged,
        "exposure": exposure,
        "weight": rng.uniform(0.5, 2, row_count),
        "cost": cost,
        "claims": rng.poisson(exposure * np.exp(score)),
        "lapsed": np.where(rng.logistic(size=row_count) < score, "yes", "no"),
        "tier": np.array(["low", "middle", "high"])[np.digitize(cost, [0, 0.5])],
    }
    return pd.DataFrame(columns)


POLICIES = generate_policies(0)
NEW_POLICIES = generate_policies(1, 400)
NEW_POLICIES.loc[0, "region"] = "unseen"
NEW_POLICIES.loc[1:3, "age"] = [5, 120, np.nan]
OPTIONS_BY_TARGET = {"cost": {"weight": "weight"}, "claims": {"exposure": "exposure"}, "lapsed": {}, "tier": {}}


@functools.cache
def train_model(family, target):
    """Return a shared model with `PAIRS`, which no test may update."""
    options = OPTIONS_BY_TARGET[target]
    return schuss.train(POLICIES, target, model=family, features=COLUMNS, interactions=PAIRS, **options)
