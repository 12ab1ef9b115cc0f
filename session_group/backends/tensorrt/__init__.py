"""What TensorRT adds to the CUDA backend."""
