"""A plug-in whose kernel takes some 150 words of arguments, where a dispatch of IREE has 64."""

import torch

from kernmill import extend

TERMS = 18


@extend.op(
    types={"x": "f32[..., width]", "y": "f32[..., width]"}, results={"out": "f32[..., width]"}
)
def blend(x, y, *, gain: float = 1.0, terms: int = TERMS, temporaries: int = 1):
    """Whole numbers stay exact, so a result may be compared bit for bit."""
    return gain * sum((n + 1) * (y if n % 2 else x) for n in range(terms))


@extend.kernel(blend)
def two_passes(x, y, gain, terms, temporaries, out):
    """Each term is an argument of its own, with an address and strides."""
    sums = {f"sum{n}": extend.temporary("f32", *out.shape) for n in range(temporaries)}
    given = {f"term{n}": y if n % 2 else x for n in range(terms)}
    constants = {"width": out.shape[-1], "terms": terms, "sums": tuple(sums)}
    for args, writes in ((given | sums, tuple(sums)), (given | sums | {"out": out}, ("out",))):
        yield extend.Launch(
            "blend.cc.j2",
            units=out.rows,
            args=args | {"gain": gain},
            writes=writes,
            constants=constants,
            work=1 << 15,
        )


def arguments(*leading):
    """Two tensors whose strides differ on every axis."""
    x = torch.randint(-9, 9, (*leading, 20)).float()
    y = torch.randint(-9, 9, (*(size + 1 for size in leading), 24)).float()
    return {"x": x, "y": y[(*(slice(size) for size in leading), slice(20))], "gain": 0.5}
