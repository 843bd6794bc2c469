"""Row formats: a matrix stored so that each row can be read, or skipped, by itself."""
