"""Each module is one rewrite, which takes a graph and gives a cheaper or safer one with the same results."""
