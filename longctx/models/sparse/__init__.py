"""Contextual sparsity: routers choose the heads and neurons of each decoded token. See docs/sparse.md."""
