import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import assert_gone

import bubblelab as bl
from bubblelab.runtime.processes.starting import PRELOAD


def add_up(ranks):
    def work(rank, world_size):
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        return rank, world_size, int(total)

    return bl.launch(work, ranks)


def failure(work, ranks=2, **options):
    with pytest.raises(bl.WorkerError) as caught:
        bl.launch(work, ranks, **options)
    assert add_up(2) == [(0, 2, 3), (1, 2, 3)]  # the next launch works
    return caught.value


def test_results_come_in_rank_order_and_no_worker_is_left():
    assert add_up(3) == [(0, 3, 6), (1, 3, 6), (2, 3, 6)]
    assert not any(map(psutil.pid_exists, bl.launch(lambda rank, size: os.getpid(), 2)))


def test_prints_come_in_rank_order(capsys):
    def work(rank, world_size):
        time.sleep(0.4 * (rank == 0))
        print("é", rank)
        os.write(2, b"from C\n")

    bl.launch(work, 3)
    assert capsys.readouterr() == ("é 0\né 1\né 2\n", "from C\n" * 3)


def test_an_error_names_its_rank_and_line_not_its_neighbours(capsys):
    def work(rank, world_size):
        print("before")
        if rank == 2:
            return {}["missing"]
        dist.barrier()

    error = failure(work, 3)
    assert (error.rank, error.kind) == (2, "KeyError")
    assert 'in work: return {}["missing"]' in str(error)
    assert capsys.readouterr().out == "before\n" * 3


def test_a_killed_rank_is_named():
    error = failure(lambda rank, size: os.kill(os.getpid(), signal.SIGKILL) if rank else dist.barrier())
    assert (error.rank, error.kind) == (1, "killed")
    assert "SIGKILL" in str(error)


def test_a_killed_rank_is_named_though_a_child_that_it_forked_lives():
    def work(rank, world_size):
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()
        os.kill(os.getpid(), signal.SIGKILL)

    assert failure(work, 1, timeout=30).kind == "killed"


def test_a_rank_starts_processes_as_its_caller_would_so_a_loader_takes_a_cells_data_set():
    class Numbers(list):
        pass

    def work(rank, world_size):
        loader = torch.utils.data.DataLoader(Numbers(range(4)), num_workers=1)
        return multiprocessing.get_start_method(), int(sum(loader))

    assert bl.launch(work, 1) == [(multiprocessing.get_all_start_methods()[0], 6)]


def test_a_deadlock_says_who_waits_for_whom_and_where(monkeypatch):
    monkeypatch.setattr("bubblelab.runtime.processes.pool.DEADLOCK_BEATS", 2)

    def work(rank, world_size):
        if rank < 2:
            dist.recv(torch.zeros(1), src=1 - rank)

    error = failure(work, 3)
    assert error.kind == "deadlock"
    assert "rank 0 waits to receive from rank 1 at line" in str(error)
    assert "dist.recv(torch.zeros(1), src=1 - rank)" in str(error)
    assert "rank 2 has finished" in str(error)


@pytest.mark.slow
def test_waiting_for_a_slow_rank_is_no_deadlock():
    def work(rank, world_size):
        time.sleep(3 * rank)
        dist.barrier()
        time.sleep(0.02 * (rank == 0))  # rank 1 finishes while rank 0's last word is that it waits
        return rank

    assert bl.launch(work, 2) == [0, 1]


@pytest.mark.slow
def test_an_endless_loop_ends_and_its_prints_are_capped(capsys):
    def work(rank, world_size):
        while True:
            print("again" * 20)

    assert failure(work, timeout=2).kind == "timeout"
    assert 0 < len(capsys.readouterr().out) < 250_000


@pytest.mark.parametrize("peer", [0, 5])
def test_a_send_to_no_other_rank_is_an_error_and_not_a_crash(peer):
    error = failure(lambda rank, size: rank or dist.isend(torch.ones(1), peer))
    assert error.rank == 0 and error.kind != "killed"


def test_after_a_large_matmul_and_from_two_threads():
    torch.randn(800, 800) @ torch.randn(800, 800)
    with ThreadPoolExecutor(2) as pool:
        assert [results[0][2] for results in pool.map(add_up, (2, 3))] == [3, 6]


def test_workers_take_the_callers_present_settings(float64, monkeypatch, tmp_path):
    add_up(1)
    monkeypatch.setenv("COURSE_SETTING", "new")
    monkeypatch.chdir(tmp_path)
    seen = bl.launch(lambda *_: (os.environ["COURSE_SETTING"], os.getcwd(), torch.ones(1).dtype), 1)
    assert seen == [("new", str(tmp_path.resolve()), torch.float64)]


def test_gloo_listens_on_loopback_only():
    def work(rank, world_size):
        return {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    assert set().union(*bl.launch(work, 2)) in ({"127.0.0.1"}, {"::1"})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((lambda rank: 0, 2), r"function of \(rank, world_size\)"),
        ((lambda r, w: 0, 0), "ranks must be"),
        ((lambda r, w: 0, 10**6), "too many"),
        ((lambda r, w: 0, 2, 0), "timeout must be"),
        ((lambda r, w: 0, 2, 5, "tpu"), "device must be"),
        ((lambda r, w, lock=threading.Lock(): 0, 2), "cannot be sent"),  # noqa: B008
    ],
)
def test_bad_input(arguments, words):
    with pytest.raises(ValueError, match=words):
        bl.launch(*arguments)


SCRIPT = """
import os, bubblelab as bl
print("started", flush=True)
def work(rank, world_size):
    open(f"{os.getpid()}.pid", "w").close()
    return 10**10**10  # never lets another thread run
bl.launch(work, 2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_script_with_no_main_guard_leaves_no_process_when_it_is_stopped(how, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as parent:
        while len(list(tmp_path.glob("*.pid"))) < 2:
            assert parent.poll() is None
            time.sleep(0.05)
        family = [child.pid for child in psutil.Process(parent.pid).children(recursive=True)]
        parent.send_signal(how)
        assert_gone(family)
        assert parent.stdout.read() == b"started\n"


def test_importing_the_package_loads_neither_torch_nor_matplotlib():
    code = (
        "import sys, bubblelab as b, bubblelab.cli; b.simulate(b.schedule('1f1b', 2, 2)); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "bubblelab.analysis.simulation" in loaded
    assert not {"torch", "matplotlib"} & set(loaded)


def test_the_fork_server_has_imported_what_workers_need():
    """A preload that fails is ignored by multiprocessing, and only makes every launch slow."""
    wanted = {PRELOAD, "bubblelab.runtime.training.rank", "torch._dynamo"}
    (missing,) = bl.launch(lambda rank, ranks: wanted - set(sys.modules), 1)
    assert missing == set()
