"""Matrix products."""


def linear(x, weight, bias=None, act_quant=None):
    return x @ weight.T + (0 if bias is None else bias)
