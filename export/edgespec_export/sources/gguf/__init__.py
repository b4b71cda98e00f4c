"""llama.cpp's GGUF files, read back into what transformers would have had."""
