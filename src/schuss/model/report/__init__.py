"""The HTML report of a model, and its comparisons of actual with expected values."""
