"""What builds hotcold and its wheels. None of it is installed with the package."""
