"""Our SIMD kernels, as one native call per step."""
