"""Each op in plain PyTorch, differentiated by autograd: the tests' oracle and the last fallback."""
