"""What to write in place of what is not traced. Each way computes the same thing."""

from akg_compare.frontend.table import ADVICE

_OUTSIDE = "before or after the call, outside the fused function"
_REASONS = {
    f"a kernel could not give NumPy's very bits, so compute it {_OUTSIDE}": """exp exp2 expm1 log
        log2 log10 log1p sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh
        arctanh cbrt logaddexp float_power angle sigmoid softmax erf""",
    f"it needs sorting, so compute it {_OUTSIDE}": """sort argsort partition argpartition unique
        lexsort intersect1d union1d setdiff1d""",
    "torch has its own order among equal elements; read only sorted values, or call ac.topk, "
    "which takes the lowest index first": "topk kthvalue",
    f"compute it {_OUTSIDE}, or write the sum of products, as in (a * b).sum(-1) for a vector b, "
    "which rounds otherwise": "matmul dot vdot vecdot inner einsum tensordot mm bmm",
    f"compute it {_OUTSIDE}, or write np.sqrt(x * x + y * y), which rounds otherwise and can "
    "overflow": "hypot",
    "return the array, and convert it after the call": "tolist tobytes numpy cpu",
}
ADVICE.update({name: advice for advice, names in _REASONS.items() for name in names.split()})
