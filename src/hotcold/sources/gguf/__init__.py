"""GGUF files: llama.cpp's, and PowerInfer's with their predictors."""
