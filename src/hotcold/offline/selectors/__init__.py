"""Fits what decides which rows a token reads: input thresholds and predictors."""
