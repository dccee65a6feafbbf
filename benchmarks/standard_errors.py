"""Robust standard errors of a claim frequency model on freMTPL2, against glum and statsmodels."""

import argparse
from collections.abc import Callable

import numpy as np
import pandas

import schuss
from benchmarks.harness.datasets import find_source_file
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.timing import time_interleaved

NUMBERS = ["VehPower", "VehAge", "DrivAge", "BonusMalus", "Density"]
CATEGORIES = ["Area", "VehBrand", "VehGas", "Region"]


def fit_schuss(frame: pandas.DataFrame) -> np.ndarray:
    """Return the HC1 errors of the intercept, the numbers and the levels, as do the peers' functions."""
    references = {name: frame[name].cat.categories[0] for name in CATEGORIES}
    options = {"loss": "poisson", "exposure": "Exposure", "covariance": "HC1", "reference_levels": references}
    return schuss.train(frame, "ClaimNb", **options).get_coefficient_table()["standard_error"]


def fit_glum(frame: pandas.DataFrame) -> np.ndarray:
    import glum

    model = glum.GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True, robust=True)
    model.fit(frame[NUMBERS + CATEGORIES], frame.ClaimNb, offset=np.log(frame.Exposure), store_covariance_matrix=True)
    return np.sqrt(model.covariance_matrix_.diagonal())


def fit_statsmodels(frame: pandas.DataFrame) -> np.ndarray:
    """Its GLM has only HC0, so the correction is applied here."""
    import statsmodels.api as sm

    design = sm.add_constant(pandas.get_dummies(frame[NUMBERS + CATEGORIES], drop_first=True, dtype=float))
    result = sm.GLM(frame.ClaimNb, design, sm.families.Poisson(), exposure=frame.Exposure).fit(cov_type="HC0")
    return result.bse.to_numpy() * np.sqrt(len(frame) / result.df_resid)


PEERS: dict[str, Callable[[pandas.DataFrame], np.ndarray]] = {"glum": fit_glum, "statsmodels": fit_statsmodels}


def run_benchmark(options: argparse.Namespace) -> None:
    """Print the time from a data frame to the errors, and how far each peer's errors are from schuss's."""
    frame = pandas.read_csv(find_source_file("fremtpl2", options.data), dtype=dict.fromkeys(CATEGORIES, "category"))
    frame = frame[[*NUMBERS, *CATEGORIES, "Exposure", "ClaimNb"]]
    print_table(_compare_with_peer(frame, name, options.runs) for name in select_cases(PEERS, options.only))


def _compare_with_peer(frame: pandas.DataFrame, name: str, run_count: int) -> dict[str, object]:
    calls = {"schuss": lambda: fit_schuss(frame), "peer": lambda: PEERS[name](frame)}
    own, peer = time_interleaved(calls, run_count).values()
    return {
        "peer": name,
        "peer, s": peer.seconds,
        "schuss, s": own.seconds,
        "ratio": peer.seconds / own.seconds,
        "largest relative difference": float(np.abs(peer.result / own.result - 1).max()),
    }
