"""Full effort: what an error at each site costs in KL, and the shares that follow."""
