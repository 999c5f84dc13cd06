"""Follows runs and searches into Weights & Biases."""
