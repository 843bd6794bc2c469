"""What all parts share, and all that the rest of the engine knows of them."""
