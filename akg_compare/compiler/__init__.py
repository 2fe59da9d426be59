"""From TE to machine code: lowering, code generation, tuning and exports."""
