"""`fuse`: the traced value, and what a traced function captures."""
