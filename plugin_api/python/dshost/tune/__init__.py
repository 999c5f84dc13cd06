"""Hyperparameter search: `dshost-tune`, and a trainable for Ray Tune in `dshost.tune.ray`."""
