"""Speed against quality, for our levels and llama.cpp's types."""
