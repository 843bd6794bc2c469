"""The real coding agents, against a server whose model follows a script."""
