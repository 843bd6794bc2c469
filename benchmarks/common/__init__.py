"""What several benchmarks share: llama.cpp's files, kept results, processes and timing."""
