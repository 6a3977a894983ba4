"""Constants, with polynomials lowest power first. Written by tools/coefficients.py."""

# exp(r) - 1 = r + r^2 P(r), |r| <= log(2) / 2; relative error 1.4e-08
EXP = (
    0.49999997, 0.16666546, 0.04166744, 0.008366253, 0.0013870284
)  # fmt: skip

# log(1 + e) = e + e^2 P(e), 0 <= e <= 1; relative error 5.3e-09
LOG1P = (
    -0.4999993, 0.33330464, -0.24958019, 0.19692102, -0.1534488, 0.10661128, -0.05745723,
    0.020086242, -0.0032904686
)  # fmt: skip

# log(1 + e) = e + e^2 P(e), sqrt(1/2) <= 1 + e <= sqrt(2); relative error 4.2e-09
LOG = (
    -0.49999988, 0.33333325, -0.2500161, 0.20002013, -0.1660843, 0.14180596, -0.132475, 0.12914729,
    -0.0762317
)  # fmt: skip

# acos(1 - z/2) = s + s z P(z), s = sqrt(z), 0 <= z <= 2; relative error 1.6e-08
ACOS = (
    0.041667264, 0.004680306, 0.0007265778, 6.40604e-05, 7.513138e-05, -2.2596096e-05, 6.7915767e-06
)  # fmt: skip

# asin(s) = s + s^3 P(s^2), |s| <= 0.5; relative error 4.9e-09
ASIN = (
    0.16666752, 0.074953094, 0.04546915, 0.024184778, 0.042158306
)  # fmt: skip

# atan(s) = s + s^3 P(s^2), |s| <= 1; relative error 1.7e-08
ATAN = (
    -0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652,
    0.0029203598
)  # fmt: skip

# sinh(s) = s + s^3 P(s^2), |s| <= 1; relative error 2.4e-08
SINH = (
    0.16666716, 0.008330271, 0.0002037334
)  # fmt: skip

# sin(s) = s + s^3 P(s^2), |s| <= 0.785; relative error 4.0e-09
SIN = (
    -0.16666655, 0.008332189, -0.00019518292
)  # fmt: skip

# cos(s) = 1 + s^2 P(s^2), |s| <= 0.785; relative error 1.2e-10
COS = (
    -0.5, 0.041666646, -0.001388731, 2.4432327e-05
)  # fmt: skip

# Phi(-a) exp(a^2 / 2) = P(a) / Q(a), 0 <= a <= 13.3; relative error 3.5e-08
GAUSSIAN_TAIL = (
    0.5, 0.43568966, 0.1813093, 0.039985057, 0.0040203286
)  # fmt: skip

# Q above
GAUSSIAN_TAIL_DENOMINATOR = (
    1.0, 1.6692642, 1.1944946, 0.4643871, 0.10023505, 0.010077326
)  # fmt: skip

# pi / 2 as a sum; all parts but the last have at most 12 bits
QUARTER_TURN = (
    1.57080078125, -4.410743713378906e-06, -4.371395334601402e-08, 2.5633440682570896e-12
)  # fmt: skip

# 1 / (2 pi) in words of 32 bits, from the one before the point
TURNS_PER_RADIAN = (
    0x00000000, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410, 0x7F9458EA
)  # fmt: skip
