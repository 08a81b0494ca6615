"""A compiled function follows what eager torch would follow, or raises."""

import contextlib
import contextvars
import dataclasses
import datetime
import functools
import gc
import os
import random
import sys
import threading
import time
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize
from torch.testing import assert_close

import kernmill as km
from kernmill import ops
from kernmill._jit.watch import Watch

X = torch.arange(8.0).view(2, 4)
GAIN, SEEN = 1, []
SETTINGS = types.ModuleType("settings")
pytestmark = pytest.mark.filterwarnings("error::kernmill.SlowPathWarning")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def traces(monkeypatch):
    seen, watching = [], Watch.watching
    monkeypatch.setattr(Watch, "watching", lambda self: seen.append(1) or watching(self))
    return seen


def gain():
    return GAIN


class Twice(nn.Module):
    def forward(self, x):
        return x * 2


class Net(nn.Module):
    shared = 1

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4, bias=False)])
        self.config = types.SimpleNamespace(gains=[1])
        self.own = 1

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        factor = self.own * self.shared * self.config.gains[0] * getattr(self, "extra", 1) * gain()
        return x * (factor if self.training else 2)


def double(module, args, result):
    return result * 2


def global_hook(net, patch, stack):
    hook = lambda module, args, y: y * 2 if module is net.layers[0] else y  # noqa: E731
    stack.enter_context(register_module_forward_hook(hook))


CHANGES = {
    "mode": lambda net, *_: net.eval(),
    "attribute": lambda net, *_: setattr(net, "own", 2),
    "new attribute": lambda net, *_: setattr(net, "extra", 2),
    "shadowed class attribute": lambda net, *_: setattr(net, "shared", 2),
    "class attribute": lambda net, patch, _: patch.setattr(Net, "shared", 2),
    "method": lambda net, patch, _: patch.setattr(Net, "forward", Twice.forward),
    "instance's method": lambda net, *_: setattr(net.layers[0], "forward", lambda x: x),
    "torch's function": lambda net, patch, _: patch.setattr(
        nn.functional, "linear", lambda x, *_: x
    ),
    "nested list": lambda net, *_: net.config.gains.insert(0, 2),
    "helper's global": lambda net, patch, _: patch.setitem(globals(), "GAIN", 2),
    "new submodule": lambda net, *_: net.layers.append(Twice()),
    "bias": lambda net, *_: setattr(net.layers[0], "bias", nn.Parameter(torch.ones(4))),
    "weight's shape": lambda net, *_: setattr(net.layers[0].weight, "data", torch.randn(2, 4)),
    "hook": lambda net, *_: net.layers[0].register_forward_hook(double),
    "global hook": global_hook,
    "parametrization": lambda net, *_: parametrize.register_parametrization(
        net.layers[0], "weight", Twice()
    ),
}


@pytest.fixture(scope="module")
def call_module():
    return km.jit(lambda module, x: module(x))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_module_is_followed(change, call_module, monkeypatch):
    net = Net()
    assert_close(before := call_module(net, X), net(X))
    with contextlib.ExitStack() as stack:
        CHANGES[change](net, monkeypatch, stack)
        assert_close(after := call_module(net, X), net(X))
    assert not torch.equal(before, after)


def test_new_tensors_and_unread_attributes_need_no_trace(traces):
    net = Net()
    compiled = km.jit(net)
    for change in (
        lambda: None,
        lambda: setattr(net, "steps", 5),
        lambda: setattr(net.layers[0].weight, "data", torch.randn(4, 4)),
        lambda: net.load_state_dict(Net().state_dict(), assign=True),
        lambda: setattr(net, "layers", Net().layers),
    ):
        change()
        assert_close(compiled(X), net(X))
    for _ in range(2):
        net.train(not net.training)
        assert_close(compiled(X), net(X))
    assert len(traces) == 2


def test_a_weight_may_be_rebound_or_be_numpys(traces):
    def quantized(make=torch.as_tensor):
        return km.quantize(make(np.random.randn(8, 4).astype(np.float32)), "int8")

    compiled = km.jit(lambda x: ops.linear(x, weight))
    for weight in (quantized(), quantized(), quantized(np.asarray)):
        assert_close(compiled(X), X @ torch.as_tensor(weight.dequantize()).T)
    assert len(traces) == 2


@dataclasses.dataclass
class Fields:
    value: object


@dataclasses.dataclass(slots=True)
class Slots:
    value: object


class Forwarding:
    def __init__(self, value):
        self.table = {"value": value}

    def __getattr__(self, name):
        return self.table[name]


class Renaming(Fields):
    def __getattribute__(self, name):
        return super().__getattribute__("value" if name == "alias" else name)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Fields, lambda p: p.value),
        (Slots, lambda p: p.value),
        (Forwarding, lambda p: p.value),
        (Renaming, lambda p: p.alias),
        (Fields, lambda p: vars(p)["value"]),
        (lambda value: {value}, min),
        (lambda value: np.array([value]), None),
        (lambda value: lambda: value, lambda p: p()),
        (lambda value: functools.partial(max, value, 0), lambda p: p()),
    ],
    ids=[
        "dataclass",
        "slots",
        "getattr",
        "getattribute",
        "vars",
        "set",
        "array",
        "lambda",
        "partial",
    ],
)
def test_objects_count_by_what_is_read_of_them(make, read, traces):
    if read is None:
        make, read = lambda value, make=make: Fields(make(value)), lambda p: int(p.value[0])
    compiled = km.jit(lambda x, p: x * read(p))
    for value in (1, 2, 1, 2):
        assert torch.equal(compiled(X, make(value)), X * value)
    assert len(traces) == 2


def test_closures_and_other_ambient_values_are_followed(monkeypatch):
    variable, table, cell = contextvars.ContextVar("gain", default=1), {"gain": 1}, 1
    monkeypatch.setattr(SETTINGS, "gain", 1, raising=False)
    monkeypatch.setitem(sys.modules, "settings", SETTINGS)

    def function(x):
        import settings

        factor = cell * table["gain"] * settings.gain * variable.get()
        return x * (factor * int(os.getenv("SOME_GAIN", "1")))

    compiled = km.jit(function)
    assert torch.equal(compiled(X), X)
    cell = 2
    assert torch.equal(compiled(X), X * 2)
    for factor, change in [
        (1, lambda: table.update(gain=0.5)),
        (2, lambda: setattr(SETTINGS, "gain", 2)),
        (1, lambda: variable.set(0.5)),
        (2, lambda: monkeypatch.setenv("SOME_GAIN", "2")),
    ]:
        change()
        assert torch.equal(compiled(X), X * factor)


def test_an_arguments_name_is_not_taken_for_a_temporarys():
    first, second = km.jit(lambda t0: torch.empty_like(t0)), km.jit(lambda t0: t0)
    assert first(X) is not X and second(X) is X


def test_equal_constants_of_other_types_differ():
    ids, holder = torch.arange(3), Fields(None)
    by_field = km.jit(lambda x: x + holder.value)
    by_key = km.jit(lambda x, table: x + next(iter(table)))
    for holder.value in (1, 1.0):
        assert_close(by_field(ids), ids + holder.value)
        assert_close(by_key(ids, {holder.value: None}), ids + holder.value)


def test_the_grad_mode_and_the_identity_of_arguments_are_followed():
    compiled = km.jit(lambda x, y: x * (1 if x is y or torch.is_grad_enabled() else 2))
    assert torch.equal(compiled(X, X), X) and torch.equal(compiled(X, X + 0), X * 2)
    with torch.enable_grad():
        assert torch.equal(compiled(X, X + 0), X)


@pytest.mark.parametrize(
    "ask",
    [
        lambda value: isinstance(value, nn.Parameter),
        lambda value: isinstance(value / 2, float),
        lambda value: torch.is_tensor(value),
        lambda value: type(value) is torch.Tensor and isinstance(type(value + 1), type),
        lambda value: getattr(value, "requires_grad", None) if torch.is_tensor(value) else None,
    ],
)
def test_questions_about_an_argument_are_answered_for_the_real_one(ask):
    compiled = km.jit(lambda x, value: x * (2 if ask(value) else 3))
    for value in (
        torch.ones(()),
        nn.Parameter(torch.ones(())),
        1.0,
        torch.ones(()).requires_grad_(),
    ):
        assert torch.equal(compiled(X, value), X * (2 if ask(value) else 3))
    assert not {"isinstance", "type"} & (globals().keys() | vars(torch).keys())


def test_whether_state_requires_grad_is_followed():
    weight = nn.Parameter(X.clone())
    compiled = km.jit(lambda x: x * (1 + weight.requires_grad))
    assert torch.equal(compiled(X), X * 2)
    weight.requires_grad = False
    assert torch.equal(compiled(X), X)
    with pytest.raises(km.UnsupportedError, match="a tensor's grad"):
        km.jit(lambda x: x if weight.grad is None else x - weight.grad)(X)
    of_result = km.jit(lambda x: x * (1 + (x + 1).requires_grad))
    assert torch.equal(of_result(nn.Parameter(X)), X)
    with torch.enable_grad(), pytest.raises(km.UnsupportedError, match="a result requires grad"):
        of_result(nn.Parameter(X))


@pytest.mark.parametrize(
    "fetch",
    [
        lambda: time.time(),
        lambda: datetime.datetime.now().second,
        lambda: len(Path(__file__).read_text()),
        lambda: open(__file__).close() or 1,
        lambda: os.path.exists(__file__),
    ],
)
def test_clocks_and_files_are_refused_only_if_they_are_read(fetch):
    compiled = km.jit(lambda x, fetches: x * (fetch() if fetches else 2))
    assert torch.equal(compiled(X, False), X * 2)
    with pytest.raises(km.UnsupportedError, match="only its trace would do"):
        compiled(X, True)
    assert sys.getprofile() is None


def test_what_is_set_on_a_tensor_is_followed_or_refused():
    tagged = X.clone()
    compiled = km.jit(lambda x: x * getattr(tagged, "gain", 1))
    assert torch.equal(compiled(X), X)
    tagged.gain = 2
    assert torch.equal(compiled(X), X * 2)
    with pytest.raises(km.UnsupportedError, match=r"x\.gain"):
        km.jit(lambda x: x * getattr(x, "gain", 1))(tagged)


def test_a_value_that_a_trace_would_fix_or_miss_is_refused():
    count, local = torch.tensor(1), threading.local()
    local.gain = 2
    with pytest.raises(km.Error, match=r"value|data"):
        km.jit(lambda x: x[:count] * 2)(X)
    with pytest.raises(km.UnsupportedError, match="local to a thread"):
        km.jit(lambda x: x * getattr(local, "gain", 1))(X)


def test_caches_of_functools_keep_no_stand_in():
    class Tables:
        ones = functools.cached_property(lambda self: torch.ones(4))

    tables, steps = Tables(), functools.cache(torch.arange)
    function = lambda x: x * tables.ones + steps(4)  # noqa: E731
    assert_close(km.jit(function)(X), function(X))


def test_the_default_dtype_is_followed():
    function, ids = lambda x: (x / 3).float(), torch.arange(3)
    compiled = km.jit(function)
    assert_close(compiled(ids), function(ids))
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert_close(compiled(ids), function(ids))
    finally:
        torch.set_default_dtype(torch.float32)


def test_autocast_is_refused_where_it_would_act():
    net, norm = km.jit(Net()), km.jit(lambda x: ops.rms_norm(x.view(-1, 4)))
    expected = net(X), norm(X)
    with torch.autocast("cpu"):
        assert torch.equal(norm(X), expected[1])
        with pytest.raises(km.UnsupportedError, match=r"autocast.*linear"):
            net(X)
    assert torch.equal(net(X), expected[0])


class Counter(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("n", torch.zeros(4))
        self.step, self.history, self.calls = step, [], 0

    def forward(self, x):
        self.step(self, x)
        return x + self.n


def test_an_update_in_place_happens_once_a_call():
    def step(self, x):
        self.n += 1
        self.calls = 1  # And back again.
        self.calls = 0

    compiled = km.jit(counter := Counter(step))
    for count in (1, 2):
        assert torch.equal(compiled(X), X + count) and counter.n.eq(count).all()


def set_global(self, x):
    global GAIN
    GAIN = x


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda self, x: setattr(self, "n", self.n + 1), "changes self.n"),
        (lambda self, x: setattr(self, "calls", self.calls + 1), "changes self.calls"),
        (lambda self, x: self.history.append(x), "changes self.history"),
        (lambda self, x: self.register_buffer("n", x[0]), "changes self.*_buffers"),
        (lambda self, x: vars(self).update(last=x), "changes self.__dict__"),
        (lambda self, x: setattr(self.n, "data", x[0]), "other memory"),
        (lambda self, x: self.n.unsqueeze_(0), "in place"),
        (lambda self, x: x.t_(), "in place"),
        (lambda self, x: SEEN.append(x), "changes SEEN"),
        (set_global, "changes GAIN"),
        (lambda self, x: random.random(), "random numbers"),
        (lambda self, x: (self.history.append(x), SEEN.append(x), 1 / 0), "ZeroDivisionError"),
    ],
)
def test_assigned_state_is_refused_and_nothing_is_disturbed(step, message):
    counter = Counter(step)
    before, buffer, members = dict(vars(counter)), counter.n, dict(vars(Counter))
    with pytest.raises(km.Error, match=message):
        km.jit(counter)(X)
    assert vars(counter) == before and dict(vars(Counter)) == members
    assert counter.n is buffer and buffer.tolist() == [0] * 4
    assert (counter.history, SEEN, GAIN) == ([], [], 1)


def test_a_container_among_the_arguments_may_not_change():
    state = {"n": X}
    with pytest.raises(km.UnsupportedError, match="changes a list or a dict among its arguments"):
        km.jit(lambda state: state.update(n=state["n"] + 1))(state)
    assert state["n"] is X


def test_a_cache_of_constants_may_fill_but_a_counter_may_not_count():
    cache, calls = {}, []
    assert torch.equal(km.jit(lambda x: x * cache.setdefault("gain", 2))(X), X * 2)
    with pytest.raises(km.UnsupportedError, match="changes calls"):
        km.jit(lambda x: calls.append(1))(X)


def test_other_threads_see_a_module_untouched_during_its_trace():
    tracing, checked, seen = threading.Event(), threading.Event(), []

    def step(self, x):
        self.calls = 1
        self.history.append(x)
        tracing.set(), checked.wait(60)
        self.calls = 0
        self.history.pop()

    def look():
        tracing.wait(60)
        seen.extend([type(counter.n + 1), counter.calls, len(counter.history)])
        checked.set()

    counter, other = Counter(step), threading.Thread(target=look)
    other.start()
    assert torch.equal(km.jit(counter)(X), X)
    other.join()
    assert seen == [torch.Tensor, 0, 0]


def test_finished_calls_keep_no_tensor_alive():
    compiled, references = km.jit(lambda module, x: module(x)), []
    gc.disable()
    try:
        for _ in range(2):
            net, x = Net(), X.clone()
            references += map(weakref.ref, (net.layers[0].weight, x, compiled(net, x)))
            del net, x
        assert [reference() for reference in references] == [None] * 6
    finally:
        gc.enable()


def test_tracing_at_every_call_is_reported():
    holder = Fields(0)
    compiled = km.jit(lambda x: x * min(holder.value, 2))
    with pytest.warns(km.SlowPathWarning, match=r"again at every call, since holder.value changes"):
        for holder.value in range(2, 10):
            assert torch.equal(compiled(X), X * 2)


def test_dynamic_cannot_name_an_object():
    with pytest.raises(km.ArgumentError, match=r"p: expected tensors.*`dynamic` names it"):
        km.jit(lambda p: p.value * 2, dynamic={"p": {0: "tokens"}})(Fields(X))


def test_the_backend_follows_a_first_hook_and_data():
    torch.compiler.reset()
    net = Net()
    function = lambda x: net(x) + net.layers[0].weight.data[0]  # noqa: E731
    compiled = torch.compile(function, backend="kernmill", fullgraph=True)
    assert_close(compiled(X), function(X))
    net.layers[0].register_forward_hook(double)
    assert_close(compiled(X), function(X))
    with register_module_forward_hook(double):
        assert_close(compiled(X), function(X))


def test_an_op_breaks_no_graph_after_a_write_to_a_dict():
    def function(x, seen):
        seen["x"] = 1
        return ops.rms_norm(x)

    compiled = torch.compile(function, backend="eager", fullgraph=True)
    assert torch.equal(compiled(X, {}), ops.rms_norm(X))


def test_the_collectors_callbacks_do_not_count_as_the_functions():
    passes, threshold = [], gc.get_threshold()
    gc.callbacks.append(lambda phase, facts: passes.append(phase))
    gc.set_threshold(100)
    try:
        assert_close(km.jit(lambda x: (x + 1).tanh() * 2)(X), (X + 1).tanh() * 2)
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*threshold)
    assert passes and gc.isenabled()
