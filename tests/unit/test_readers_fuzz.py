"""Seeded damage to types, specs and artifacts. The outcome is a right value or a km.Error.

`--seed N --draws 2000` makes a long campaign of it.
"""

import hashlib
import io
import json
import random
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

import kernmill as km
from kernmill._cli import reports
from kernmill.compiler.frontend import type_syntax
from kernmill.compiler.frontend.spec_file import Spec
from kernmill.compiler.specs import public_ops
from kernmill.runtime.artifact import manifest
from kernmill.runtime.artifact.archive import Artifact
from kernmill.runtime.dtypes import DTYPES, TensorType
from kernmill.targets import TARGETS

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format1"
MANIFEST = "kernmill/manifest.json"
SCRAPS = [*"[]{}(),+-*.=:'\"\\/#$ \t\n\r\0_019aé٣", "\ufeff", "9" * 30, "torch.", "[[", "..."]
ODD_VALUES = [None, True, 0, -1, 1, 3, 2**31, 2**70, 0.5, float("nan"), "", "f32", "x", "i32[]"]
ODD_VALUES += ["bf16[n]", [], [1], ["add", 1], [[]], {}, {"format": "int4"}, {"$": "Plan"}]
SPEC = """
[kernels.up]
op = "linear"
x = "bf16[tokens, 64]"
weight = { format = "int4", shape = [32, 64], group = 32, symmetric = false, scale = "f16" }
act_quant = "int8"

[kernels.attend]
op = "paged_attention"
q = "f16[tokens, 4, 16]"
k_cache = "f16[blocks, 8, 2, 16]"
v_cache = "f16[blocks, 8, 2, 16]"
block_table = "i32[seqs, pages]"
seq_lens = "i32[seqs]"
query_start = "i32[seqs+1]"
window = 128
return_lse = true

[kernels.route]
op = "topk_softmax"
logits = "f32[tokens, 8]"
k = 2
"""


@pytest.fixture
def rng(draw):
    return random.Random(draw)


def mistyped(rng, text):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *SCRAPS]) + text[at + rng.choice([0, 0, 1, 3]) :]
    return text


def places(node):
    """Every (container, key) in a document."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def damage(rng, document):
    node, key = rng.choice(list(places(document)))
    match rng.randrange(4):
        case 0:
            del node[key]
        case 1 if isinstance(node, dict):
            node[mistyped(rng, key)] = node.pop(key)
        case 2 if isinstance(node[key], str):
            node[key] = mistyped(rng, node[key])
        case _:
            node[key] = json.loads(json.dumps(rng.choice(ODD_VALUES)))


def random_type(rng):
    sizes = [1, 7, 32, "tokens", "N", "_n2", "seqs+1", "class", "f32"]
    return TensorType(rng.choice(list(DTYPES)), tuple(rng.choices(sizes, k=rng.randrange(9))))


def test_a_type_reads_the_same_however_it_is_spaced_and_spelled(rng):
    def spaced(word):
        return rng.choice(["", " ", "\t", "  \xa0"]) + word + rng.choice(["", " ", "\r\n"])

    for kind in (random_type(rng) for _ in range(100)):
        long_name = DTYPES[kind.dtype].long_name
        dtype = rng.choice([kind.dtype, kind.dtype.upper(), long_name, f"torch.{long_name}"])
        sizes = ",".join(spaced(str(size).replace("+", spaced("+"))) for size in kind.shape)
        assert type_syntax.tensor_type(spaced(f"{spaced(dtype)}[{sizes}]")) == kind


def test_a_mistyped_type_is_refused_or_read_as_written(rng):
    for text in (mistyped(rng, str(random_type(rng))) for _ in range(300)):
        with suppress(km.SpecError):
            kind = type_syntax.tensor_type(text)
            dtype, _, sizes = "".join(text.split()).removesuffix("]").partition("[")
            written = [int(size) if size.isdigit() else size for size in sizes.split(",") if sizes]
            assert (kind.dtype, list(kind.shape)) == (dtype.removeprefix("torch."), written)
            assert str(kind).isascii()


def assert_read_as_written(source, document):
    with suppress(km.Error):
        functions = Spec(source).functions(TARGETS["x86-generic"])
        assert [function.name for function in functions] == list(document()["kernels"])
        for function in functions:
            parameters = {parameter.name: parameter for parameter in function.parameters}
            for key, value in document()["kernels"][function.name].items():
                assert key in (*parameters, "op", "kernel")  # None is dropped in silence.
                if isinstance(value, int | float):
                    held = vars(parameters[key])
                    assert held.get("value", held.get("default")) == value


def test_a_mistyped_spec_is_refused_or_read_as_written(rng, tmp_path):
    path = tmp_path / "spec.toml"
    for _ in range(40):
        text = mistyped(rng, SPEC)
        path.write_bytes(text.encode())
        assert_read_as_written(path, lambda text=text: tomllib.loads(text.lstrip("\ufeff")))


def test_a_spec_with_odd_values_is_refused_or_read_as_written(rng):
    for _ in range(60):
        document = tomllib.loads(SPEC)
        if rng.random() < 0.5:
            damage(rng, document)
        else:
            table = rng.choice(list(document["kernels"].values()))
            keys = [*public_ops()[table["op"]].signature.parameters, "kernel"]
            table[rng.choice(keys)] = rng.choice(ODD_VALUES)
        assert_read_as_written(document, lambda document=document: document)


def scrambled(rng, data, start=0):
    at, length = rng.randrange(start, len(data)), rng.choice([1, 1, 4, 100])
    other = bytes(byte ^ rng.randint(1, 255) for byte in data[at : at + length])
    return data[:at] + rng.choice([other + data[at + length :], data[at + length :], b""])


def with_digest(data):
    return data[:-64] + hashlib.sha256(data[:-64]).hexdigest().encode()


@pytest.fixture(params=["x86-generic", "cuda-sm90"])
def original(request):
    return Artifact.read(FIXTURES / f"{request.param}.vmfb")


def test_damage_to_any_byte_is_refused_by_the_digest(rng, original, tmp_path):
    for _ in range(10):
        (tmp_path / "a.vmfb").write_bytes(scrambled(rng, original.data))
        with pytest.raises(km.ArtifactError, match="digest does not match"):
            km.load(tmp_path)


def test_a_damaged_archive_with_a_right_digest_is_refused_or_read_right(rng, original, tmp_path):
    start = zipfile.ZipFile(io.BytesIO(original.data)).getinfo(MANIFEST).header_offset
    directory = original.data.index(b"PK\1\2", start)
    for _ in range(10):
        data = scrambled(rng, original.data, rng.choice([start, directory]))
        (tmp_path / "a.vmfb").write_bytes(with_digest(data))
        with suppress(km.ArtifactError):
            assert Artifact.read(tmp_path / "a.vmfb").manifest == original.manifest


def with_manifest(artifact, document):
    stream = io.BytesIO(artifact.data)
    with zipfile.ZipFile(stream, "a") as archive, pytest.warns(match="Duplicate name"):
        archive.writestr(MANIFEST, json.dumps(document))  # The later member counts.
    return with_digest(stream.getvalue())


@pytest.mark.filterwarnings("ignore::kernmill.SlowPathWarning")
def test_a_damaged_manifest_with_a_right_digest_is_refused_or_usable(rng, original, tmp_path):
    path, text, refused = tmp_path / "a.vmfb", original.member(MANIFEST), 0
    for _ in range(12):
        damage(rng, document := json.loads(text))
        path.write_bytes(with_manifest(original, document))
        try:
            found = Artifact.read(path).manifest
        except km.ArtifactError as why:
            assert str(path) in str(why)
            refused += 1
            continue
        assert manifest.dumps(found) == manifest.dumps(manifest.loads(json.dumps(document)))
        assert reports.inspect(path).data[found.target]["entries"].keys() == found.entries.keys()
        with suppress(km.Error):
            library = km.load(path)
            for name in library.entries:
                with pytest.raises(km.Error):
                    library[name]()
    assert refused
