"""How a server follows a repository: which version to build next, from what, and what it has refused."""
