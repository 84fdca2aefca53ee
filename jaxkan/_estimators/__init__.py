"""What the scikit-learn estimators do to a table before `fit` sees it, and their choice of a model."""
