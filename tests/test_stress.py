"""Threads, forks, long runs and exhausted memory."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import fastlm
from fastlm.ops.layer_norm import add_layer_norm


def every_op(seed, size=96):
    """A training step through each kernel, as a function of its seed alone."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(12, size // 4, size, generator=generator)
    lstm = fastlm.nn.LSTM(size, size, bidirectional=seed % 2 == 0)
    for parameter in lstm.parameters():
        torch.nn.init.normal_(parameter, std=0.1, generator=generator)
    hidden = lstm(x)[0][None, ..., :size]
    hidden = add_layer_norm(fastlm.attention(hidden, hidden, hidden, causal=True), hidden, None, None, 1e-5)[
        0
    ]
    labels = torch.randint(4 * size, hidden.shape[:-1], generator=generator)
    fastlm.linear_cross_entropy(hidden, lstm.weight_ih_l0, labels).backward()
    fastlm.clip_grad_norm_(lstm.parameters(), 0.1)
    fastlm.optim.AdamW(lstm.parameters(), lr=1.0, eps=1.0).step()
    return lstm.weight_hh_l0.detach()


def test_threads_get_what_they_get_alone():
    expected = [every_op(seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(every_op, range(12))), expected, rtol=0, atol=0)


def test_forked_workers_after_the_parent_has_used_threads():
    expected = [every_op(seed) for seed in range(4)]
    loader = DataLoader(
        range(4), None, num_workers=2, collate_fn=every_op, multiprocessing_context="fork", timeout=120
    )
    torch.testing.assert_close(list(loader), expected)


def resident_bytes():
    gc.collect()
    return 4096 * int(Path("/proc/self/statm").read_text().split()[1])


def test_a_hundred_thousand_calls_leak_nothing():
    lstm, x = fastlm.nn.LSTM(4, 4), torch.randn(1, 2, 3, 4, requires_grad=True)

    def call(rounds):  # of five calls
        for _ in range(rounds):
            fastlm.attention(x, x, lstm(x[0])[0][None]).sum().backward()
            fastlm.clip_grad_norm_(lstm.parameters(), 1e-3)
        return len(gc.get_objects()), resident_bytes()

    counts, sizes = torch.tensor([call(4000) for _ in range(5)]).diff(dim=0).T
    # The heap may grow once; a leak grows it every time, by at least 32 bytes a round.
    assert sizes.median() < 4000 * 16
    assert counts.max() < 100


def test_a_long_call_lets_other_threads_run():
    """The other thread sees half-scaled gradients, which it could not while the kernel held the GIL."""
    parameters = [torch.nn.Parameter(torch.empty(4_000_000)) for _ in range(4)]
    seen, done = threading.Event(), threading.Event()
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    first, last = parameters[0].grad.numpy()[:1], parameters[-1].grad.numpy()[-1:]

    def watch():
        while not done.is_set() and not seen.is_set():
            if first[0] < last[0]:
                seen.set()

    watcher = threading.Thread(target=watch)
    watcher.start()
    for attempt in range(200):
        if not seen.is_set():
            fastlm.clip_grad_norm_(parameters, 0.9**attempt)
    done.set()
    watcher.join()
    assert seen.is_set()


OUT_OF_MEMORY = """
import resource, torch, fastlm

lstm, x = fastlm.nn.LSTM(4, 4096).requires_grad_(False), torch.randn(2, 200, 4)
small = fastlm.nn.LSTM(4, 256)
expected = small(x)[0]
used = 4096 * int(open("/proc/self/statm").read().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20), -1))  # too little to pack the weights
try:
    lstm(x)
except MemoryError:
    assert torch.equal(small(x)[0], expected)
    print("refused")
"""


@pytest.mark.parametrize("threads", ["1", "2"])
def test_running_out_of_memory_in_a_kernel_is_an_error(threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    assert (
        subprocess.check_output([sys.executable, "-c", OUT_OF_MEMORY], text=True, timeout=120) == "refused\n"
    )
