"""Cross-validation, and its result. `schuss.splitting` makes the folds, and `schuss.model.metrics` scores them."""
