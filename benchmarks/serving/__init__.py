"""`hotcold serve`, measured over HTTP."""
