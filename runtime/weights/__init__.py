"""How quantized weights are made, laid out and decoded.

`Weight` itself is in runtime/weight.py, the module that its pickles name.
"""
