"""Peak memory against the budget."""
