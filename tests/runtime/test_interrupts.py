"""Real interrupts, in a script, a kernel and under torchrun."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import torch
from helpers import TORCHRUN, assert_gone
from jupyter_client.manager import start_new_kernel

import bubblelab as bl
from bubblelab.apps.checkpoint import load
from bubblelab.runtime.client.interrupts import Terminated, interrupts

PATIENCE = 90  # seconds

# Each update adds 1 to both biases. In the third, the last rank waits for the file "go".
TRAIN = """
import itertools, os, pathlib, time, torch
import bubblelab as bl

class Shift(torch.nn.Module):
    def __init__(self, waits):
        super().__init__()
        self.bias, self.waits = torch.nn.Parameter(torch.zeros(())), waits

    def forward(self, x):
        if self.waits and self.bias == 2:
            pathlib.Path(f"waiting.{os.getpid()}").touch()
            while not os.path.exists("go"):
                time.sleep(0.01)
        return x + self.bias

sgd = lambda p: torch.optim.SGD(p, lr=1)
with bl.Pipeline([Shift(False), Shift(True)], lambda o, t: -o.mean(), bl.schedule("1f1b", 2, 2), sgd) as p:
    p.fit(itertools.repeat((torch.ones(2), torch.ones(2))), progress=False)
"""


def wait_for(find):
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def waiting_worker(folder):
    return int(wait_for(lambda: list(folder.glob("waiting.*")))[0].suffix[1:])


def saved_biases(folder):
    files = folder.glob("bubblelab-weights-*/weights-*.pt")
    return {name: bias.item() for file in files for name, bias in torch.load(file).items()}


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*arguments):
        (tmp_path / "train.py").write_text(TRAIN)
        with (tmp_path / "errors").open("w") as errors:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=tmp_path,
                env=os.environ | {"TMPDIR": str(tmp_path)},
                stderr=errors,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
            )
        started.append(process)
        return process

    yield start
    for process in started:
        process.terminate()
        process.wait()


def press_ctrl_c(process, folder):
    os.killpg(process.pid, signal.SIGINT)
    wait_for(lambda: "Stopping after this step" in (folder / "errors").read_text())


def test_the_first_interrupt_waits_for_the_outermost_block_and_the_second_does_not():
    before, reached = signal.signal(signal.SIGINT, signal.default_int_handler), []
    for count in (1, 2):
        with pytest.raises(KeyboardInterrupt), interrupts.deferred():
            with interrupts.deferred():
                for _ in range(count):
                    signal.raise_signal(signal.SIGINT)
            reached.append(count)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert reached == [1] and not interrupts.pending()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], TORCHRUN])
def test_a_script_finishes_its_update_and_says_where_the_weights_are(start, tmp_path, launcher):
    script = start(*launcher, "train.py")
    worker = waiting_worker(tmp_path)
    press_ctrl_c(script, tmp_path)
    (tmp_path / "go").touch()
    assert script.wait(PATIENCE) != 0
    assert saved_biases(tmp_path) == {"0.bias": 3, "1.bias": 3}
    assert f"also in {tmp_path}/bubblelab-weights-" in (tmp_path / "errors").read_text()
    assert_gone([worker])


@pytest.mark.slow
def test_a_script_that_is_told_to_terminate_finishes_its_update_and_says_where_the_weights_are(
    start, tmp_path
):
    script = start("train.py")
    worker = waiting_worker(tmp_path)
    script.terminate()
    (tmp_path / "go").touch()
    assert script.wait(PATIENCE) != 0
    assert saved_biases(tmp_path) == {"0.bias": 3, "1.bias": 3}
    (folder,) = tmp_path.glob("bubblelab-*")
    assert str(folder) in (tmp_path / "errors").read_text()
    assert_gone([worker])


@pytest.mark.slow
def test_a_termination_of_every_process_of_the_job_keeps_the_update(start, tmp_path):
    script = start("train.py")
    worker = waiting_worker(tmp_path)
    for process in [psutil.Process(script.pid), *psutil.Process(script.pid).children(recursive=True)]:
        process.terminate()
    (tmp_path / "go").touch()
    assert script.wait(PATIENCE) == 1
    assert saved_biases(tmp_path) == {"0.bias": 3, "1.bias": 3}
    assert_gone([worker])


@pytest.mark.slow
def test_a_termination_ends_a_step_that_never_would_and_keeps_the_update_before(start, tmp_path):
    script = start("train.py")
    worker = waiting_worker(tmp_path)
    script.terminate()
    assert script.wait(PATIENCE) == 1
    assert saved_biases(tmp_path) == {"0.bias": 2, "1.bias": 2}
    (folder,) = tmp_path.glob("bubblelab-*")
    assert (tmp_path / "errors").read_text().count(str(folder)) == 1
    assert_gone([worker])


BETWEEN_CALLS = """
import gc, signal

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup

def trained(steps):
    p = bl.Pipeline([Shift(False), Shift(False)], lambda o, t: -o.mean(), bl.schedule("1f1b", 2, 2), sgd)
    p.fit([(torch.ones(2), torch.ones(2))] * steps, progress=False)
    return p

first, second = trained(1), trained(3)
first.close()
del first
gc.collect()
signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_termination_between_calls_keeps_a_run_that_has_no_with_block(name, start, tmp_path):
    (tmp_path / "open.py").write_text(TRAIN.partition("with bl.")[0] + BETWEEN_CALLS.replace("SIGTERM", name))
    assert start("open.py").wait(PATIENCE) == 1
    assert saved_biases(tmp_path) == {"0.bias": 3, "1.bias": 3}
    (folder,) = tmp_path.glob("bubblelab-*")
    assert (tmp_path / "errors").read_text().count(str(folder)) == 1


@pytest.mark.slow
def test_a_termination_saves_and_ends_a_script_whose_threads_would_go_on(start, tmp_path):
    thread = """
import threading
from bubblelab.runtime.client import interrupts

interrupts.GRACE_SECONDS = 0
threading.Thread(target=time.sleep, args=[600]).start()
"""
    (tmp_path / "open.py").write_text(TRAIN.partition("with bl.")[0] + thread + BETWEEN_CALLS)
    script = start("open.py")
    assert script.wait(PATIENCE) == -signal.SIGKILL
    assert "weights trained so far are kept" in (tmp_path / "errors").read_text()
    assert saved_biases(tmp_path) == {"0.bias": 3, "1.bias": 3}


CAUGHT = """
for trial in range(2):
    try:
        with bl.Pipeline([Shift(False)], lambda o, t: -o.mean(), bl.schedule("1f1b", 1, 1), sgd) as p:
            p.step(torch.ones(2), torch.ones(2))
            raise LookupError("pruned")
    except LookupError:
        if trial:
            raise
"""


@pytest.mark.slow
def test_each_folder_that_an_error_leaves_is_named_once_though_the_error_was_caught(start, tmp_path):
    (tmp_path / "sweep.py").write_text(TRAIN.partition("with bl.")[0] + CAUGHT)
    assert start("sweep.py").wait(PATIENCE) == 1
    said = (tmp_path / "errors").read_text()
    assert [said.count(str(folder)) for folder in tmp_path.glob("bubblelab-*")] == [1, 1]


def test_no_handler_of_ctrl_c_swallows_a_termination():
    with pytest.raises(Terminated), interrupts.on_termination():
        signal.raise_signal(signal.SIGTERM)
    assert not issubclass(Terminated, KeyboardInterrupt | Exception) and not interrupts.pending()


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGVTALRM])
def test_a_handler_that_takes_the_weights_waits_for_the_step_or_is_refused(number, request):
    caller, taken = os.getpid(), []

    def loss(output, targets):
        os.kill(caller, number)
        return -output.mean()

    def handler(*_):
        try:
            taken.append(pipeline.state_dict()["1.bias"].item())
        except RuntimeError as error:
            taken.append(str(error))

    request.addfinalizer(partial(signal.signal, number, signal.signal(number, handler)))
    layers, x = [torch.nn.Identity(), torch.nn.Linear(1, 1)], torch.zeros(1, 1)
    torch.nn.init.zeros_(layers[1].bias)
    sgd = partial(torch.optim.SGD, lr=1)
    with bl.Pipeline(layers, loss, bl.schedule("1f1b", 2, 1), sgd, check=False, reduction="mean") as pipeline:
        assert [pipeline.step(x, x).loss for _ in range(2)] == [0, -1]
    if number == signal.SIGUSR1:
        assert taken == [1, 2]
    else:
        assert len(taken) == 2 and all("in the middle of another call" in each for each in taken)


def test_a_forked_child_and_a_script_with_its_own_handler_keep_their_ways_to_terminate():
    with interrupts.on_termination():
        if (child := os.fork()) == 0:
            os._exit(signal.getsignal(signal.SIGTERM) != signal.SIG_DFL)
        assert signal.signal(signal.SIGTERM, print) != signal.SIG_DFL
    assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is print
    assert os.waitpid(child, 0) == (child, 0)


@pytest.mark.slow
def test_a_process_that_torchrun_ends_for_anothers_error_saves_its_part(start, tmp_path):
    loader = """
def batches():
    yield torch.ones(2), torch.ones(2)
    time.sleep(600 * int(os.environ["RANK"]))
    raise OSError("a damaged file")

sgd ="""
    fit = TRAIN.replace("itertools.repeat((torch.ones(2), torch.ones(2)))", "batches()")
    (tmp_path / "fails.py").write_text(fit.replace("\nsgd =", loader))
    script = start(*TORCHRUN, "fails.py")
    assert script.wait(PATIENCE) != 0
    assert saved_biases(tmp_path) == {"0.bias": 1, "1.bias": 1}
    assert "names a folder of its own" in (tmp_path / "errors").read_text()


@pytest.mark.slow
def test_a_second_interrupt_ends_a_step_that_never_would_and_keeps_the_update_before(start, tmp_path):
    script = start("train.py")
    worker = waiting_worker(tmp_path)
    press_ctrl_c(script, tmp_path)
    os.killpg(script.pid, signal.SIGINT)
    assert script.wait(PATIENCE) != 0
    assert saved_biases(tmp_path) == {"0.bias": 2, "1.bias": 2}
    assert len(list(tmp_path.glob("bubblelab-*"))) == 1
    assert_gone([worker])


@pytest.mark.slow
def test_the_stop_button_leaves_the_weights_for_the_next_cell(tmp_path):
    env = os.environ | {"IPYTHONDIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    manager, client = start_new_kernel(PATIENCE, cwd=tmp_path, env=env)

    def reply_to(request):
        while (reply := client.get_shell_msg(timeout=PATIENCE))["parent_header"]["msg_id"] != request:
            pass
        return reply["content"]

    try:
        training = client.execute(TRAIN, stop_on_error=False)
        worker = waiting_worker(tmp_path)
        manager.interrupt_kernel()
        time.sleep(0.3)
        (tmp_path / "go").touch()
        reply = reply_to(training)
        assert reply["ename"] == "KeyboardInterrupt" and "state_dict()" in "".join(reply["traceback"])
        assert_gone([worker])
        check = client.execute("assert [bias.item() for bias in p.state_dict().values()] == [3, 3]")
        assert reply_to(check)["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
@pytest.mark.parametrize("is_terminated", [False, True])
def test_the_train_command_saves_the_step_at_which_it_was_interrupted(start, tmp_path, is_terminated):
    options = "--stages 2 --blocks 2 --width 8 --steps 999999 --every 999999 --checkpoint run.pt"
    command = start(
        "-c", "from bubblelab.cli import main; raise SystemExit(main())", "train", *options.split()
    )
    wait_for(lambda: "loss=" in (tmp_path / "errors").read_text())
    command.terminate() if is_terminated else press_ctrl_c(command, tmp_path)
    assert command.wait(PATIENCE) == (1 if is_terminated else 130)
    assert "Traceback" not in (tmp_path / "errors").read_text()
    saved = load(tmp_path / "run.pt")
    assert {state["step"].item() for state in saved.optimizer.values()} == {len(saved.losses)}
