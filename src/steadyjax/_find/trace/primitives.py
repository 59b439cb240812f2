"""What each of JAX's primitives does.

One that isn't listed may mix all of its entries, and rounds its result once.
"""

from enum import Flag, auto
from functools import cache


class Trait(Flag):
    # Which entries it reads.
    IDENTITY = auto()  # It passes its inputs on, with a new name, type or placement.
    ELEMENTWISE = auto()
    MOVES = auto()  # It only rearranges or picks from its first operand.
    RECASTS = auto()  # It gives all of that operand, in a new shape or dtype.
    ASSEMBLES = auto()  # It puts its operands side by side, or one into another.
    REDUCES = auto()  # It combines all the entries along some axes.
    CUMULATIVE = auto()
    SCATTERS = auto()  # It combines updates with the entries that they land on.
    ORDERS = auto()  # Where it puts an entry depends on the values.
    MATRIX = auto()  # It works on each matrix of a batch as a whole.
    OPAQUE = auto()  # It runs code that we can't see, such as a callback or a kernel.
    # What it does with them.
    ADDS = auto()
    MULTIPLIES = auto()
    PRODUCT = auto()  # A matrix product or a convolution.
    DECIDES = auto()  # It compares numbers, or combines booleans.
    HOLDS_COMBINER = auto()  # Its jaxpr only says how to combine two numbers.
    BITWISE = auto()  # It means something else in another dtype.
    # Every entry of its result reads some entry of each operand, and keeps its NaN.
    KEEPS_NAN = auto()
    # Each entry of its result is one of an operand's, or fits wherever that does.
    EXACT = auto()
    # It may round after each of many steps, so only running it shows what is lost.
    RUNNING = auto()


_ENTRY = Trait.ELEMENTWISE
_MOVE = Trait.MOVES | Trait.EXACT
_SCATTER = Trait.SCATTERS | Trait.HOLDS_COMBINER
_ROWS = {
    """
    copy device_put layout_constraint name optimization_barrier preduced pvary
    reduced_vary_cast reshard sharding_constraint stop_gradient vary_unreduced_cast
    """: Trait.IDENTITY,
    "add add_any sub": _ENTRY | Trait.ADDS | Trait.KEEPS_NAN,
    "mul square": _ENTRY | Trait.MULTIPLIES | Trait.KEEPS_NAN,
    "integer_pow": _ENTRY | Trait.MULTIPLIES,
    "div sqrt rsqrt exp log logistic tanh": _ENTRY | Trait.KEEPS_NAN,
    "neg abs": _ENTRY | Trait.EXACT | Trait.KEEPS_NAN,
    "max min clamp sign floor ceil round": _ENTRY | Trait.EXACT,
    "real imag conj complex": _ENTRY | Trait.EXACT,
    "eq ne lt le gt ge is_finite and or not xor": _ENTRY | Trait.DECIDES,
    """
    rem fma fmuladd pow cbrt one_minus_square polynomial reduce_precision
    exp2 expm1 exp2m1 log2 log1p log2p1 erf erfc erf_inv igamma_grad_a
    sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh
    sinpi cospi tanpi asinpi acospi atanpi atan2pi
    """: _ENTRY,
    """
    lgamma digamma polygamma zeta igamma igammac regularized_incomplete_beta
    bessel_i0e bessel_i1e
    """: _ENTRY | Trait.RUNNING,
    "convert_element_type": _ENTRY | Trait.RECASTS | Trait.KEEPS_NAN,
    "stage": _ENTRY | Trait.RECASTS,
    "nextafter": _ENTRY | Trait.BITWISE,
    "bitcast_convert_type random_gamma": Trait.BITWISE,
    "broadcast_in_dim reshape squeeze transpose": (
        _MOVE | Trait.RECASTS | Trait.KEEPS_NAN
    ),
    "slice split": _MOVE | Trait.KEEPS_NAN,
    "dynamic_slice gather rev tile unstack": _MOVE,
    "concatenate stack pad dynamic_update_slice": Trait.ASSEMBLES | Trait.EXACT,
    "scatter": Trait.ASSEMBLES | Trait.HOLDS_COMBINER,
    "scatter-add": _SCATTER | Trait.ADDS | Trait.RUNNING,
    "scatter-sub scatter-mul": _SCATTER | Trait.RUNNING,
    "scatter-max scatter-min": _SCATTER | Trait.EXACT,
    "reduce_sum": Trait.REDUCES | Trait.ADDS | Trait.RUNNING | Trait.KEEPS_NAN,
    "reduce_prod": Trait.REDUCES | Trait.RUNNING,
    "reduce_max reduce_min": Trait.REDUCES | Trait.EXACT,
    "reduce_and reduce_or": Trait.REDUCES | Trait.DECIDES,
    "reduce reduce_window": Trait.HOLDS_COMBINER | Trait.RUNNING,
    "select_and_scatter": Trait.HOLDS_COMBINER,
    "reduce_window_sum psum reduce_scatter": Trait.ADDS | Trait.RUNNING,
    "cumsum": Trait.CUMULATIVE | Trait.ADDS | Trait.RUNNING,
    "cumprod cumlogsumexp": Trait.CUMULATIVE | Trait.RUNNING,
    "cummax cummin": Trait.CUMULATIVE | Trait.EXACT,
    "select_n reduce_window_max reduce_window_min approx_top_k empty": Trait.EXACT,
    "sort top_k select_and_gather_add": Trait.ORDERS | Trait.EXACT,
    "select_and_scatter_add": Trait.ORDERS | Trait.RUNNING,
    "dot_general": Trait.PRODUCT | Trait.KEEPS_NAN,
    "conv_general_dilated ragged_dot_general": Trait.PRODUCT,
    """
    cholesky eig eigh geqrf geqp3 householder_product lu qr schur svd triangular_solve
    """: Trait.MATRIX | Trait.RUNNING,
    "fft hessenberg tridiagonal tridiagonal_solve": Trait.RUNNING,
    "buffer_callback ffi_call io_callback pure_callback": Trait.OPAQUE,
}
TABLE = {name: traits for names, traits in _ROWS.items() for name in names.split()}
# cuDNN has several primitives with each of these prefixes.
KERNELS = ("dot_product_attention", "scaled_matmul")

# Primitives whose derivative can be infinite where their value is not, and the steps of
# that derivative which can make it so.
STEEP = {
    **dict.fromkeys(("sqrt", "rsqrt", "abs"), ("div",)),
    **dict.fromkeys(("log", "log2", "log1p", "log2p1"), ("div",)),
    **dict.fromkeys(("atanh", "div"), ("div", "integer_pow")),
    **dict.fromkeys(("acos", "asin", "acospi", "asinpi", "acosh"), ("rsqrt",)),
    **dict.fromkeys(("cbrt", "integer_pow"), ("integer_pow",)),
    **dict.fromkeys(("eig", "eigh", "svd"), ("div", "integer_pow")),
    **dict.fromkeys(("qr", "cholesky", "lu"), ("triangular_solve",)),
    **dict.fromkeys(
        ("atan2", "atan2pi"), ("div", "integer_pow", "custom_jvp_call", "eval_jaxpr")
    ),
    "pow": ("pow", "log"),
}


@cache
def has(primitive: str, *traits: Trait) -> bool:
    """Whether it has any of these."""
    own = Trait.OPAQUE if primitive.startswith(KERNELS) else TABLE.get(primitive)
    return own is not None and any(trait in own for trait in traits)
