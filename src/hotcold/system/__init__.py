"""Every call that differs between Linux, macOS and Windows."""
