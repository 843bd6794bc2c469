"""What is in RAM and what stays on disk, when a model is larger than its budget."""
