"""The host waits for a GPU only when the user asks for a value, and learns of bad indices then."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import assert_same, normal

import tcompile as tc
from tcompile.runtime.cuda import checks

ROOT = Path(__file__).parents[2]
GPT = runpy.run_path(str(ROOT / "examples/gpt.py"))["GPT"]


def host_waits(function, *args):
    return sum(x["host_waits"] for x in tc.explain(function, *args).to_dict()["graphs"])


@pytest.mark.takes_turns(2)
@pytest.mark.one_in(2)
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_transformers_step_never_waits(library, mode):
    def train(device, wrap, before_the_last=lambda: None):
        tc.manual_seed(0)
        model = GPT(layers=1, width=32, heads=2, vocabulary=48, context=8).to(device)
        step, optimizer = wrap(model), tc.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for number in range(3):
            if number == 2:
                before_the_last()
            ids = ((tc.arange(16).view(2, 8) + number) % 48).to(device)
            loss = step(ids, ids)
            optimizer.zero_grad()
            loss.backward()
            tc.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return model, ids, loss

    library.lazy, before = True, []
    compiled = tc.compile(mode=mode)
    model, ids, loss = train("cuda", compiled, lambda: before.append(library.waits))
    assert library.waits == before[0] and not tc.cuda.current_stream().query()
    assert host_waits(model, ids, ids) == 0
    assert_same(loss, train("cpu", lambda model: model)[2], 1e-4)


def test_explain_counts_the_waits_that_there_are(library):
    def function(x, count):
        count += 1
        return (x * 2).cpu(), x.sum()

    x, count, compiled = tc.ones(4).cuda(), tc.zeros(()), tc.compile(function)
    compiled(x, count)
    before = library.calls["cuStreamSynchronize"]
    compiled(x, count)
    assert library.calls["cuStreamSynchronize"] - before == host_waits(function, x, count) == 2


def two_lookups(table, first, second):
    rows = table[first]
    return rows + table.index_select(0, second)


def line_of(text):
    return next(n for n, x in enumerate(Path(__file__).read_text().splitlines(), 1) if text in x)


@pytest.mark.parametrize("mode", ["eager", None, "reduce-overhead"])
@pytest.mark.parametrize("bad", [5, -6, -(2**63), 2**40])
def test_a_bad_index_is_raised_at_the_next_wait_with_its_line(cuda, mode, bad):
    function = two_lookups if mode == "eager" else tc.compile(two_lookups, mode=mode)
    table, good = normal(tc, 5, 3), tc.tensor([0, 4, 2])
    given = [x.cuda() for x in (table, good, tc.tensor([0, bad, 2]))]
    for places, text in (((2, 1), "rows = table"), ((1, 2), "return rows +")):
        result = function(given[0], *(given[n] for n in places))
        later = result * 2
        with pytest.raises(IndexError) as caught:
            later.tolist()
        assert f"index {bad} is out of range for a dimension of size 5" in str(caught.value)
        assert f'"{__file__}", line {line_of(text)}\n    {text}' in str(caught.value)
        assert_same(function(given[0], given[1], given[1]), two_lookups(table, good, good))


def test_a_plan_from_disk_names_this_programs_lines(cuda):
    table, bad = normal(tc, 5, 3).cuda(), tc.tensor([7]).cuda()
    first = tc.compile(lambda x, i: x[i] * 3)
    second = tc.compile(lambda x, j: x[j] * 3)
    for function, text in ((first, "x[i] * 3"), (second, "x[j] * 3")):
        function(table, bad)
        with pytest.raises(IndexError, match=re.escape(text)):
            tc.cuda.synchronize()


def test_a_step_with_a_bad_index_stays_inside_its_tensors(cuda):
    """The fixture gives each launch only its own buffers."""

    def loss(table, ids):
        return tc.nn.functional.cross_entropy(tc.nn.functional.embedding(ids, table), ids)

    table, ids = normal(tc, 6, 6).cuda().requires_grad_(), tc.tensor([1, 10**6, -(10**6)]).cuda()
    for function in (loss, tc.compile(loss)):
        function(table, ids).backward()
        with pytest.raises(IndexError, match="1000000 is out of range"):
            tc.cuda.synchronize()


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x.to("cpu", non_blocking=True).tolist(),
        lambda x: tc.cuda.synchronize(),
        lambda x: tc.cuda.current_stream().synchronize(),
        lambda x: tc.cuda.current_stream().record_event().synchronize(),
    ],
)
def test_each_wait_raises_all_that_was_found_once(library, wait):
    x, library.lazy = tc.arange(4).cuda(), True
    x[x + 1]
    x // x
    tc.cuda.empty_cache()  # it waits too, for its own reasons
    with pytest.raises(IndexError, match="index 4") as caught:
        wait(x)
    assert "Also RuntimeError: ZeroDivisionError" in caught.value.__notes__[0]
    wait(x)


def test_no_error_is_lost_when_the_words_run_out(library, monkeypatch):
    monkeypatch.setattr(checks, "WORDS", 2)
    index, library.lazy = tc.tensor([2]).cuda(), True
    for size in range(2, 8):
        tc.ones(size).cuda()[index]
    with pytest.raises(IndexError, match=r"index 2 .* size 2"):
        tc.cuda.synchronize()


@pytest.mark.one_in(2)
@pytest.mark.parametrize("index", [3, 4])
def test_no_error_is_lost_at_exit(tmp_path, index):
    script = tmp_path / "script.py"
    script.write_text(f"""\
import sys; sys.path[:0] = {[str(ROOT), str(ROOT / "tests")]!r}
import gpus, tcompile
if not gpus.has_real_gpu():
    simulation = gpus.simulating(gpus.Library(), {{}})
    simulation.__enter__().lazy = True
log = open({str(tmp_path / "log")!r}, "w")
log.write("kept")
tcompile.ones(4).cuda()[tcompile.tensor([{index}]).cuda()]
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == (index == 4) and (tmp_path / "log").read_text() == "kept"
    assert ('script.py", line 8' in done.stderr) == ("IndexError" in done.stderr) == (index == 4)


# Copies


@pytest.mark.parametrize("count", [4, 2**15])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_copy_from_pageable_memory_is_staged(library, count, non_blocking):
    library.lazy, host = True, tc.ones(count)
    x = host.cuda(non_blocking=non_blocking)
    host.zero_()
    y = host.cuda(non_blocking=non_blocking)  # which must not be staged in the same block
    assert library.waits == 0 and not tc.cuda.current_stream().query()
    assert (x.cpu().sum(), y.cpu().sum()) == (count, 0)


def test_a_pinned_batch_is_copied_beside_other_work_and_kept_until_then(library):
    side, library.lazy = tc.cuda.Stream(), True
    batch = tc.ones(1024).pin_memory()
    address = batch.data_ptr()
    with side:
        x = batch.to("cuda", non_blocking=True)
        y = tc.zeros(1024, device="cuda").copy_(batch, non_blocking=True)
    del batch
    assert tc.zeros(1024).pin_memory().data_ptr() != address
    assert library.waits == 0 and not side.query()
    side.synchronize()
    assert x.tolist() == y.tolist() == [1] * 1024
    locked = library.calls["cuMemHostAlloc"]
    for _ in range(5):
        assert tc.ones(1024).pin_memory().cuda(non_blocking=True).sum().item() == 1024
    assert library.calls["cuMemHostAlloc"] == locked


def test_a_copy_to_the_host_waits_only_when_it_is_read(library):
    x, into, library.lazy = tc.arange(6.0).view(2, 3).cuda(), tc.zeros(2, 3).pin_memory(), True
    host = (x + 1).t().to("cpu", non_blocking=True)
    version = into._version
    into.copy_(x * 2, non_blocking=True)
    assert host.is_pinned() and host.stride() == (1, 3) and library.waits == 0
    assert host.tolist() == [[1, 4], [2, 5], [3, 6]]
    tc.cuda.synchronize()
    assert into.tolist() == [[0, 2, 4], [6, 8, 10]] and into._version == version + 1


def test_the_host_stays_within_reach_of_the_copies(library, monkeypatch):
    monkeypatch.setattr("tcompile.runtime.cuda.pinned.MOST_BUSY", 4 * 4096)
    library.lazy = True
    copies = [tc.full((1024,), float(n)).cuda() for n in range(20)]
    assert library.calls["cuMemHostAlloc"] <= 6
    assert [x.cpu()[-1].item() for x in copies] == list(range(20))
    tc.cuda.empty_cache()
    assert library.calls["cuMemFreeHost"] == library.calls["cuMemHostAlloc"]


@pytest.mark.parametrize("count", [4, 1024])
@pytest.mark.parametrize("way", ["cuda", "copy_", "compiled"])
def test_an_offloaded_tensor_comes_back_with_no_synchronising(library, count, way):
    """PyTorch makes both copies in the stream's order."""
    back = {
        "cuda": tc.Tensor.cuda,
        "copy_": tc.zeros(count).cuda().copy_,
        "compiled": tc.compile(lambda host: host.cuda()),
    }[way]
    x, offloaded, library.lazy = tc.ones(count).cuda(), tc.zeros(2, count).pin_memory(), True
    for number in (1, 2):
        offloaded[1].copy_(x * number, non_blocking=True)
        assert back(offloaded[1]).tolist() == [number] * count
