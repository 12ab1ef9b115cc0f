"""PyTorch's EmbeddingBag, which its exporters write as a Loop: reading the Loop, recognising it, and replacing it."""
