"""Short ways to write TIR, for the stages that no `compute` can say and for lowering."""
