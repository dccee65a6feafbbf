"""The calls that wrote the golden files, and that the tests repeat."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import schuss

DIRECTORY = Path(__file__).parent / "format_1"
INPUT_DIRECTORY = DIRECTORY / "inputs"


class Case(NamedTuple):
    """One training call. With ``base_model``, the call updates that golden model instead."""

    data: str
    target: str | None
    options: dict
    new_data: str | None = None
    base_model: str | None = None
    save_count: int = 2
    """The checkpoint is the one written by this many saves. With 0 the case has only a model."""

    def get_arguments(self, *, new=False):
        """Return the data and the target, of the training rows or the new rows."""
        path = INPUT_DIRECTORY / ((new and self.new_data) or self.data)
        if path.suffix != ".npz":
            return str(path), self.target
        with np.load(path) as arrays:
            return arrays["X"], arrays["y"]

    def train_model(self, **options):
        if self.base_model is None:
            return schuss.train(*self.get_arguments(), **self.options, **options)
        model = schuss.load(DIRECTORY / "models" / f"{self.base_model}.schuss")
        return model.update(*self.get_arguments(), **self.options, **options)

    def compute_scores(self, model):
        """Return the linear scores of the first new rows."""
        return model.decision_function(self.get_arguments(new=True)[0])[:30]

    def update_model(self, model):
        return model.update(*self.get_arguments(new=True))


def make_numeric_case(target, save_count=2, **options):
    return Case("numeric.csv", target, {"features": list("abc"), **options}, "numeric_new.csv", save_count=save_count)


ADAM = {"optimizer": "adam", "epochs": 4}
OPTIMIZERS = ["sgd", "gd", "svrg", "momentum", "nesterov", "adagrad", "rmsprop", "adam"]
SCHEDULES = [
    schuss.Constant(0.02),
    schuss.InverseDecay(0.05, 0.01),
    schuss.ExponentialDecay(0.05, 0.01),
    schuss.PowerDecay(0.05),
    schuss.CosineDecay(0.05, steps=5000),
]
VERSION_DEPENDENT_TABLES = [
    *("units.csv", "two_units.csv", "amounts.csv", "postcodes.csv", "zones.csv", "long_integers.csv", "genotypes.csv"),
    *("mixed_case_codes.csv", "regions.csv", "region_target.csv", "repeated_id.csv", "brands.csv", "months.csv"),
    *("month_names.csv", "quarters.csv", "births.csv", "offsets.csv", "durations.csv", "stores.parquet"),
    *("digit_levels.parquet", "zoned.parquet", "merged.xlsx", "error_cell.xlsx", "durations.xlsx"),
]

CASES = {
    # Column types and sources
    "mixed_columns": Case("mixed.csv", "y", {}, "mixed_new.csv", save_count=0),
    "mixed_columns_adam": Case("mixed.csv", "y", ADAM, "mixed_new.csv"),
    "hashed_levels": Case("users.csv.xz", "y", {"optimizer": "sgd", "epochs": 2}, "users_new.csv", save_count=0),
    "decimal_commas": Case("commas.csv", "y", ADAM),
    "nested_json": Case("nested.jsonl", "y", ADAM),
    "array": Case("dense.npz", None, {}, save_count=0),
    "array_as_table": Case("tall.npz", None, {"categorical": ["x2"], **ADAM}),
    "libsvm_adagrad": Case("wide.svm", None, {"optimizer": "adagrad", "l1_ratio": 0.5, "epochs": 3}, "wide_new.svm"),
    "streamed": Case("stream.csv.gz", "y", {"optimizer": "adam", "epochs": 2, "memory": "1MB"}, save_count=3),
    # Solvers
    "exact_newton": make_numeric_case("label", 1, tol=1e-9),
    "exact_newton_multiclass": make_numeric_case("grade", 1, tol=1e-9),
    "newton": Case("wide.svm", None, {"l1_ratio": 1, "alpha": 3e-4, "tol": 1e-6}, "wide_new.svm", save_count=1),
    "newton_hinge": make_numeric_case("label", 1, loss="hinge"),
    "dual": Case("wide.svm", None, {"tol": 1e-8}, "wide_new.svm", save_count=1),
    "primal_dual": Case("wide.svm", None, {"loss": "hinge", "alpha": 0.003}, "wide_new.svm", save_count=1),
    "lasso": make_numeric_case("label", 1, l1_ratio=1, alpha=0.03, tol=1e-9),
    "alpha_path": make_numeric_case("label", 1, alpha="cv", **ADAM),
    # Optimizer state
    **{name: make_numeric_case("y", optimizer=name, epochs=4) for name in OPTIMIZERS},
    **{f"schedule_{rate.name}": make_numeric_case("y", learning_rate=rate, **ADAM) for rate in SCHEDULES},
    "backtracking": make_numeric_case("label", learning_rate="backtracking", epochs=4),
    "averaged": make_numeric_case("y", optimizer="sgd", average=5, epochs=4),
    "cumulative_l1": make_numeric_case("y", optimizer="sgd", l1_ratio=1, alpha=0.05, epochs=4),
    "early_stopping": make_numeric_case("y", 3, optimizer="adam", learning_rate=0.3, validation=0.3, patience=3),
    "multiclass_adam": make_numeric_case("grade", class_weight="balanced", **ADAM),
    "offset": make_numeric_case("y", offset="base", standardize=False, **ADAM),
    "exposure": make_numeric_case("count", loss="poisson", exposure="years", **ADAM),
    # Updates
    "update_adam": Case("mixed_new.csv", "y", {"epochs": 4}, base_model="mixed_columns_adam"),
    "update_online": Case("numeric_new.csv", "label", {"epochs": 4}, base_model="exact_newton"),
    # Defaults of the objective that later formats changed
    "weighted_alpha": make_numeric_case("label", 1, weight="weight"),
    "weighted_alpha_adam": make_numeric_case("label", weight="weight", **ADAM),
    "poisson_rates": make_numeric_case("rate", loss="poisson", weight="weight", **ADAM),
    "gamma_unit": make_numeric_case("cost", loss="gamma", **ADAM),
    "tweedie_unit": make_numeric_case("cost", loss="tweedie", **ADAM),
    "huber_outliers": make_numeric_case("spiky", loss="huber", **ADAM),
    "insensitive_outliers": make_numeric_case("spiky", loss="epsilon_insensitive", **ADAM),
    "quantile_outliers": make_numeric_case("spiky", loss="quantile", **ADAM),
    "quantile_outliers_auto": make_numeric_case("spiky", 1, loss="quantile"),
    "default_tol": make_numeric_case("count", 1, loss="poisson", alpha=0),
    "exposure_auto_loss": make_numeric_case("claimed", exposure="years", **ADAM),
    # Tables that later formats read differently
    **{name.replace(".", "_"): Case(name, "y", ADAM) for name in VERSION_DEPENDENT_TABLES},
    "one_week": Case("one_week.csv", "y", ADAM, "one_week_new.csv"),
    "row_numbers": Case("row_numbers.data", "3", ADAM),
    "float32": Case("float32.parquet", "y", ADAM),
    "recursive_pattern": Case("tree/**/*.csv", "y", ADAM, "tree/a.csv"),
    "partitioned": Case("lake/*/*.parquet", "y", ADAM),
    "cluster": Case("tree/**/*.csv", "y", {"cluster": 1, **ADAM}, "tree/a.csv"),
}
