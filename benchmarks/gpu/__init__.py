"""What `make gpu-check` runs. None of it needs the network, gguf or the server's packages."""
