"""`edgespec tune`: the GPU launches that are fastest on this device, by measurement."""
