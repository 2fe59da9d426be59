"""Comparisons, arithmetic and reductions as TE stages. This folder imports TVM."""
