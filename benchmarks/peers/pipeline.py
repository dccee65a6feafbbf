"""A typical pandas and scikit-learn script: ``train CSV TARGET MODEL`` or ``predict MODEL CSV OUTPUT``."""

import sys

import joblib
import pandas


def train_pipeline(input_path: str, target: str, model_path: str) -> None:
    """Fit imputation, scaling, one-hot encoding and SGD to a CSV file, and save the pipeline."""
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import SGDClassifier, SGDRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    table = pandas.read_csv(input_path).drop(columns="Id", errors="ignore")
    y = table.pop(target)
    transformer = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )
    estimator = SGDClassifier("log_loss", random_state=0) if y.nunique() == 2 else SGDRegressor(random_state=0)
    pipeline = make_pipeline(transformer, estimator).fit(table, y)
    joblib.dump(pipeline, model_path)


def write_predictions(model_path: str, input_path: str, output_path: str) -> None:
    """Apply a saved pipeline to a CSV file, and write the predictions as CSV."""
    pipeline = joblib.load(model_path)
    predictions = pipeline.predict(pandas.read_csv(input_path))
    pandas.DataFrame({"prediction": predictions}).to_csv(output_path, index=False)


if __name__ == "__main__":
    subcommands = {"train": train_pipeline, "predict": write_predictions}
    subcommands[sys.argv[1]](*sys.argv[2:])
