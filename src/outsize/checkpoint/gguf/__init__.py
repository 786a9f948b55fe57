"""llama.cpp's model files, presented as the checkpoints that they were made from."""
