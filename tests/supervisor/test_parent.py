"""To the user and the scheduler, the parent is not there. None of these jobs imports torch."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from gradlens_otel.cli import main
from gradlens_otel.config import Settings
from gradlens_otel.supervisor.memory import memory_kills
from gradlens_otel.supervisor.options import checked
from gradlens_otel.supervisor.tree import is_alive
from tests.support.night import RUN, until

# Each delivery is a byte in the pipe, even if Python would join two into one call of the handler.
COUNTER = """
import os, signal, sys
reader, writer = os.pipe()
os.set_blocking(writer, False)
signal.set_wakeup_fd(writer)
for name in "TERM INT HUP USR1 USR2".split():
    signal.signal(getattr(signal, "SIG" + name), lambda *_: None)
print(os.getpid(), flush=True)
while (number := os.read(reader, 1)[0]) != signal.SIGUSR2:
    print(number, flush=True)
"""


@contextlib.contextmanager
def job(code, *options, before=(), **more):
    command = [*before, *RUN, *options, "--", sys.executable, "-c", code]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True, **more
    ) as parent:
        try:
            yield parent
        finally:
            parent.kill()


def test_each_signal_arrives_once_whoever_it_is_sent_to():
    with job(COUNTER) as parent:
        parent.stdout.readline()
        family = [parent.pid, *(one.pid for one in psutil.Process(parent.pid).children())]
        for number, send in [
            (signal.SIGTERM, lambda number: os.kill(parent.pid, number)),
            (signal.SIGINT, lambda number: os.killpg(parent.pid, number)),
            (
                signal.SIGHUP,
                lambda number: [os.kill(pid, number) for pid in reversed(family)],
            ),  # as Slurm does
            (signal.SIGUSR1, lambda number: os.kill(parent.pid, number)),
        ]:
            send(number)
            assert parent.stdout.readline() == f"{number:d}\n"
        parent.send_signal(signal.SIGUSR2)
        assert (parent.stdout.read(), parent.wait(30)) == ("", 0)


@pytest.mark.parametrize(
    ("code", "status"),
    [("exit(7)", 7), ("import os; os.abort()", -signal.SIGABRT), ("import os; os.kill(os.getpid(), 9)", -9)],
)
def test_it_ends_as_the_job_did_and_leaves_no_run(code, status, tmp_path):
    with job(
        code, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path), "GRADLENS_DIRECTORY": "."}
    ) as parent:
        assert parent.wait(30) == status
    assert not [one for one in tmp_path.iterdir() if one.is_dir()]


def test_descriptors_and_ignored_signals_are_inherited():
    reader, writer = os.pipe()
    code = f"import os, signal; os.write({writer}, signal.getsignal(signal.SIGHUP).name.encode())"
    with job(code, before=["nohup"], pass_fds=[writer], stdin=subprocess.DEVNULL) as parent:
        os.close(writer)
        with open(reader) as written:
            assert (written.read(), parent.wait(30)) == ("SIG_IGN", 0)


def test_a_killed_parent_leaves_no_orphan():
    detached = "subprocess.Popen(['sleep', '300'], start_new_session=True).pid"
    with job(f"import os, subprocess; print({detached}, flush=True); os.wait()") as parent:
        pids = [
            *map(int, parent.stdout.readline().split()),
            *(one.pid for one in psutil.Process(parent.pid).children()),
        ]
        parent.kill()
        until(lambda: not any(map(is_alive, pids)))


def test_it_is_small():
    with job(COUNTER, "--restarts", "1", env=os.environ | {"GRADLENS_RUN": "small"}) as parent:
        parent.stdout.readline()
        process = psutil.Process(parent.pid)
        assert process.memory_info().rss < 60e6
        assert not [one.path for one in process.memory_maps() if "torch" in one.path or "numpy" in one.path]


@pytest.mark.extended
def test_a_terminal_with_pdb_ctrl_c_and_ctrl_z(tmp_path):
    import pexpect

    (tmp_path / "debugged.py").write_text(f"answer = 42\nbreakpoint()\n{COUNTER}")
    environ = os.environ | {"PS1": "ready> ", "TERM": "dumb"}
    shell = pexpect.spawn("bash", ["--norc"], cwd=tmp_path, env=environ, encoding="utf-8", timeout=30)
    with contextlib.closing(shell):
        shell.sendline(" ".join([*RUN, "--", sys.executable, "debugged.py"]))
        shell.expect_exact("(Pdb)")
        shell.sendline("p answer + 1")
        shell.expect_exact("43")
        shell.sendline("c")
        shell.expect(r"\n(\d{2,})\r")
        pid = int(shell.match[1])
        shell.sendcontrol("z")
        shell.expect_exact("Stopped")
        shell.sendline("fg; echo status $?")
        until(lambda: psutil.Process(pid).status() != psutil.STATUS_STOPPED)
        shell.sendcontrol("c")
        shell.expect_exact("2\r")
        psutil.Process(pid).parent().send_signal(signal.SIGUSR2)
        shell.expect_exact("status 0")
        assert shell.before.strip() == ""


@pytest.mark.slow
def test_as_the_first_process_of_a_container():
    orphan = "import subprocess; subprocess.run('sleep 0.1 &', shell=True)\nimport time; time.sleep(0.5)\n"
    code = f"{orphan}import os; print(os.getppid(), flush=True); time.sleep(300)"
    with job(
        code, before=["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    ) as outer:
        assert outer.stdout.readline() == "1\n"
        (first,) = psutil.Process(outer.pid).children()
        assert psutil.STATUS_ZOMBIE not in [one.status() for one in first.children()]
        first.terminate()
        assert outer.wait(30) == 128 + signal.SIGTERM


def test_a_fault_of_its_own_does_not_end_the_job():
    broken = "from gradlens_otel.supervisor import job as j, parent as p; j.Job._trouble = p._decide = None"
    command = [
        sys.executable,
        "-c",
        f"{broken}\nfrom gradlens_otel.cli import main; main()",
        "run",
        "--restarts",
        "1",
    ]
    done = subprocess.run([*command, "--", "sh", "-c", "sleep 0.6; exit 5"], capture_output=True, text=True)
    assert done.returncode == 5
    assert "will bring no restart" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_job_that_was_told_to_stop_is_not_restarted(number):
    code = f"import signal, time; signal.signal({number:d}, lambda *_: exit(9)); print(flush=True); time.sleep(300)"
    with job(code, "--restarts", "2") as parent:
        parent.stdout.readline()
        parent.send_signal(number)
        assert (parent.stdout.read(), parent.wait(30)) == ("", 9)


@pytest.mark.parametrize(
    ("words", "environ", "message"),
    [
        (["--restarts", "-1"], {}, "x>=0"),
        (["--restarts", "1", "--restart-on", "crash,stal"], {}, "Did you mean 'stall'"),
        (["--restarts", "1", "--restart-on", ""], {}, "crash, stall, blowup"),
        (["--restart-on", "crash"], {}, "without --restarts"),
        (["--resume-with", "--resume {ckpt}"], {}, "needs {checkpoint}"),
        (["--resume-with", "'{checkpoint}"], {}, "no closing quotation"),
        (["--restarts", "1"], {"GRADLENS_STORE": "0"}, "needs the run store"),
        (["--restarts", "1", "--", "torchrun", "--nnodes", "1:4"], {}, "for one node"),
        (["--restarts", "1"], {"RANK": "1", "WORLD_SIZE": "2"}, "for one node"),
    ],
)
def test_wrong_options_are_refused_before_the_job_starts(words, environ, message):
    result = CliRunner().invoke(main, ["run", *words, "no-such-program"], env=environ)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("-r {checkpoint} --out={folder}", ["-r", "/a b/{folder}.pt", "--out=/a b"]),
        ("--init_from=resume", ["--init_from=resume"]),
    ],
)
def test_a_path_stays_one_word(text, words):
    options = checked(["train"], Settings(), 1, None, text)
    assert (options.command_from("/a b/{folder}.pt"), options.command_from(None)) == (
        ["train", *words],
        ["train"],
    )


def test_resuming_needs_a_name_or_restarts():
    with job("print('started')", "--resume-with", "{checkpoint}", stderr=subprocess.PIPE) as parent:
        printed, said = parent.communicate(timeout=30)
    assert (printed, parent.returncode) == ("", 2)
    assert "GRADLENS_RUN" in said


@pytest.mark.parametrize(
    ("line", "file", "content"),
    [
        ("0::/job/step", "job/step/memory.events", "low 0\noom 9\noom_kill 3\noom_group_kill 0\n"),
        ("0::/outside/the/container", "memory.events", "oom_kill 3\n"),
        (
            "0::/\n4:memory:/job",
            "memory/job/memory.oom_control",
            "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n",
        ),
    ],
)
def test_kills_for_memory_are_counted_in_both_kinds_of_control_group(line, file, content, tmp_path):
    (tmp_path / "own").write_text(line)
    assert memory_kills(tmp_path / "own", tmp_path) == 0
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(content)
    assert memory_kills(tmp_path / "own", tmp_path) == 3
