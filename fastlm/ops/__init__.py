"""One file an op: argument checks, choice of backend, buffers and autograd."""
