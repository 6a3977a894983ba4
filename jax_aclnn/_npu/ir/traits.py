"""What the compiler knows about each operation, whichever pass or rule asks."""

from typing import NamedTuple


class Traits(NamedTuple):
    """An operation that is not in the table has none of them, and no pass touches it.

    Attributes:
        is_pure: It only computes its results, so it may be merged with its twin, moved, or run
            when nobody needs it.
        is_elementwise: Each element of a result depends only on the same element of the operands.
        is_associative: It is commutative too, so a reduction may apply it in any order.
        is_view: It only changes how memory is read, and so usually launches nothing.
        is_cipher: It turns the words of a key and a counter into random words, element by element.
        is_linear_time: It costs about one pass over its operands and results.
        runs_in_registers: The host can compute it, on single integers that the host knows.
        is_control_flow: Its regions are whole functions, which the passes visit.
        is_collective: It exchanges data between devices, so the host can never stand in for it.
        passes_operands_on: It never looks at an element, so it takes any dtype.
        dialect: Where it is defined. Operations of ``"aclnn"`` are made by our own passes.
    """

    is_pure: bool = False
    is_elementwise: bool = False
    is_associative: bool = False
    is_view: bool = False
    is_cipher: bool = False
    is_linear_time: bool = False
    runs_in_registers: bool = False
    is_control_flow: bool = False
    is_collective: bool = False
    passes_operands_on: bool = False
    dialect: str = "stablehlo"


UNKNOWN = Traits()

_PURE = Traits(is_pure=True)
_LINEAR = _PURE._replace(is_linear_time=True)
_VIEW = _LINEAR._replace(is_view=True, passes_operands_on=True)
_ELEMENTWISE = _LINEAR._replace(is_elementwise=True)
_INTEGER = _ELEMENTWISE._replace(runs_in_registers=True)

_GROUPS = {
    "add multiply minimum maximum and or xor": _INTEGER._replace(is_associative=True),
    "subtract negate divide remainder abs sign clamp not compare convert": _INTEGER,
    "select": _INTEGER._replace(passes_operands_on=True),
    """
    exponential exponential_minus_one log log_plus_one sqrt rsqrt cbrt power logistic sine cosine
    tan tanh atan2 floor ceil round_nearest_even round_nearest_afz is_finite reduce_precision
    bitcast_convert shift_left shift_right_logical shift_right_arithmetic popcnt
    count_leading_zeros real imag complex fma exp2 log2
    """: _ELEMENTWISE,
    "asin acos sinh cosh asinh acosh atanh erf erfc erf_inv": _ELEMENTWISE._replace(dialect="chlo"),
    "reshape broadcast_in_dim": _VIEW._replace(runs_in_registers=True),
    "transpose slice": _VIEW,
    "constant": _LINEAR._replace(runs_in_registers=True, passes_operands_on=True),
    "partition_id replica_id": _PURE._replace(runs_in_registers=True),
    "iota reduce": _LINEAR,
    """
    concatenate pad reverse dynamic_slice dynamic_update_slice gather
    """: _PURE._replace(passes_operands_on=True),
    """
    scatter sort dot_general convolution reduce_window select_and_scatter cholesky
    triangular_solve fft rng_bit_generator
    """: _PURE,
    "top_k": _PURE._replace(dialect="chlo"),
    "while case": Traits(is_control_flow=True, passes_operands_on=True),
    "optimization_barrier custom_call after_all create_token": Traits(passes_operands_on=True),
    """
    all_reduce all_gather reduce_scatter all_to_all collective_permute collective_broadcast
    """: Traits(is_collective=True, passes_operands_on=True),
    "ragged_all_to_all": Traits(is_collective=True, passes_operands_on=True, dialect="aclnn"),
    # They are not pure, since where they stand decides how much of the device's memory is held.
    """
    to_host to_device load_from_host store_on_host allocate_on_host reshape_on_host
    """: Traits(passes_operands_on=True, dialect="aclnn"),
    "reinterpret": _ELEMENTWISE._replace(dialect="aclnn", passes_operands_on=True),
    "threefry2x32 philox4x32": _PURE._replace(is_cipher=True, dialect="aclnn"),
    """
    argmax argmin biased_dot biased_convolution first_element split norm norm_gradient
    batch_norm batch_norm_gradient softmax softmax_gradient gelu gelu_gradient grouped_dot
    dequantising_dot cached_attention lu on_host fusion partial_reduce
    """: _PURE._replace(dialect="aclnn"),
}

TRAITS = {name: traits for names, traits in _GROUPS.items() for name in names.split()}
