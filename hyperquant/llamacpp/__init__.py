"""llama.cpp's programs, which make and run GGUF files."""
