"""A TensorRT engine whose layers are plugins that launch our CUDA kernels."""
