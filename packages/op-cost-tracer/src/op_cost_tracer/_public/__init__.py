"""The public fronts, which tie the layers below them together: `Hardware`, `Report` and `trace`."""
