"""Two primitives that torch-mlir cannot express, rewritten in the text of its linalg."""

import re

_TO_BF16 = re.compile(r'%(?P<y>\w+) = "arith.truncf"\((?P<x>%\w+)\).* : \(f32\) -> bf16')
# To the nearest, with ties to even.
_ROUNDING = """\
%one.{y} = arith.constant 1 : i32
%shift.{y} = arith.constant 16 : i32
%half.{y} = arith.constant 0x7fff : i32
%quiet.{y} = arith.constant 0x400000 : i32
%bits.{y} = arith.bitcast {x} : f32 to i32
%high.{y} = arith.shrui %bits.{y}, %shift.{y} : i32
%odd.{y} = arith.andi %high.{y}, %one.{y} : i32
%bias.{y} = arith.addi %half.{y}, %odd.{y} : i32
%number.{y} = arith.addi %bits.{y}, %bias.{y} : i32
%nan.{y} = arith.ori %bits.{y}, %quiet.{y} : i32
%is_nan.{y} = arith.cmpf uno, {x}, {x} : f32
%wide.{y} = arith.select %is_nan.{y}, %nan.{y}, %number.{y} : i32
%rounded.{y} = arith.shrui %wide.{y}, %shift.{y} : i32
%narrow.{y} = arith.trunci %rounded.{y} : i32 to i16
%{y} = arith.bitcast %narrow.{y} : i16 to bf16"""


def rewritten(linalg: str) -> str:
    """`atan2` stands for `copysign`, which torch-mlir lacks.

    A rounding to bf16 is spelled in integers, since IREE drops one whose result is widened again.
    """
    linalg = linalg.replace('"math.atan2"', '"math.copysign"')
    return _TO_BF16.sub(lambda found: _ROUNDING.format(**found.groupdict()), linalg)
