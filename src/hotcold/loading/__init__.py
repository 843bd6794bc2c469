"""Options, budgets and placement, made into a model that is ready to step."""
