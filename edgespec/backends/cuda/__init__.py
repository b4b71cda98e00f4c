"""Our CUDA kernels, replayed as CUDA graphs. The tensorrt backend builds on this package."""
