"""Stored weights and artifacts name their layout, so its order may never change."""

import zlib

import numpy as np
import pytest

from kernmill._conformance.random_weights import ENCODINGS
from kernmill.runtime.dtypes import WeightType
from kernmill.runtime.weights import layouts

# Of the layouts "plain", "panel16.v1" and "mma16.v1".
CHECKSUMS = {
    "int2": "f2376f98 e76a9f2d df865299",
    "int2_fine": "30570008 63facfee 212c8752",
    "int3": "41265af3 8f917da0 b1c693a0",
    "awq": "888ceb67 b38a56bd 50adbed3",
    "act_order": "46f6b02e 47505f50 fa864c07",
    "gptq8": "e640f910 f126cabe af094b72",
    "w8": "5b4d3212 d9a7b2ef 34eb95f9",
    "block_fp8": "cbca46e9 d745b35c bc1d77d4",
    "nvfp4": "9ebec6ff 48d3e55b 0a16262e",
    "mxfp4": "b44f5b27 9e60dbb5 06413eaf",
    "mxfp8": "edef99f0 15caeba1 26b3c780",
    "q4_0": "616ed3b1 181e68da 5d94b9fa",
    "q8_0": "5f8bd67f 156923b4 791845de",
    "q3_k": "2eb8a4a6 bf473dfb cd234587",
    "q4_k": "946ecb56 1006460c 1fe5cd28",
    "q5_k": "5dcf6dc9 4c98d2f8 097a43be",
    "q6_k": "63c81990 12639567 022f2c1d",
    "iq4_nl": "616ed3b1 181e68da 5d94b9fa",
    "nf4": "5bc56477 7524c880 30ae19a0",
    "act_order_shard": "abaf451a 4467c1d1 4b8c65f7",
    "w4a8": "b44f5b27 9e60dbb5 06413eaf",
    "q4_1": "baf56954 d73cb792 3e1311e3",
    "q5_1": "9a7094cb ff6d76bb f1186a4a",
    "q2_k": "d9b73780 f53f96dc 6b85e4e2",
    "iq4_xs": "edbea406 cb31f21a d6befe1c",
    "iq2": "6a7ffe94 4da6c889 5242a4d2",
    "iq3_xxs": "edbea406 cb31f21a d6befe1c",
    "iq3_s": "edbea406 cb31f21a d6befe1c",
    "bnb_fp4": "5bc56477 7524c880 30ae19a0",
    "sparse_f16": "db26cf5d 0dbc11eb 634b0b88",
    "sparse_bf16": "db26cf5d 0dbc11eb 634b0b88",
    "sparse_int8": "dc048aee 2d6e405e c75d4d1d",
    "sparse_fp8": "dc048aee 2d6e405e c75d4d1d",
}


def checksum(kind, layout):
    def entries(part):
        bits = kind.bits if part.name == "codes" else min(part.bits, 7)
        scrambled = np.arange(20 * kind.entries(part)) * 2654435761 >> 11
        return (scrambled % 2**bits).astype(np.uint16).reshape(20, -1)

    rows = {name: entries(part) for name, part in kind.parts.items()}
    stored = layouts.encode(kind, layout, rows)
    types = " ".join(f"{name} {t}" for name, t in layouts.buffer_types(kind, layout).items())
    return zlib.crc32(b"".join([types.encode(), *(array.tobytes() for array in stored.values())]))


def checksums(encoding):
    kind = WeightType(shape=(20, 768), **ENCODINGS[encoding])
    return " ".join(f"{checksum(kind, name):08x}" for name in ("plain", "panel16.v1", "mma16.v1"))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_layout_keeps_its_order(encoding):
    assert checksums(encoding) == CHECKSUMS[encoding]
