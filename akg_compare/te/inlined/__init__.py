"""A kernel's stages as one block, which is what a schedule is given."""
