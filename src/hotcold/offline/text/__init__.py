"""The text that a model is calibrated and measured on."""
