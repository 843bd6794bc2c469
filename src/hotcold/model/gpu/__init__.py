"""Layers on a GPU. Importing these modules loads PyTorch."""
