"""Starting a helper process, talking to it, and saying how it ended."""

import signal
import subprocess

import pytest

from videoinfer.util.process import describe_exit, start_helper, start_python


def test_a_helper_has_the_parents_path_ignores_ctrl_c_and_is_seen_to_die(tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text(
        "def serve(connection):\n    while True:\n        connection.send(2 * connection.recv())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from doubling import serve

    process, connection = start_helper(serve)
    with connection:
        for number in (1, 2):
            connection.send(number)
            assert connection.recv() == 2 * number
            process.send_signal(signal.SIGINT)
        process.kill()
        with pytest.raises(EOFError):
            connection.recv()
    assert describe_exit(process.wait()) == "Killed"


def test_a_script_gets_added_variables_and_no_modules_of_the_working_directory(
    tmp_path, monkeypatch
):
    (tmp_path / "json.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    program = "import json, os, sys; print(os.environ['WORD']); sys.exit(3)"
    with start_python(["-c", program], env={"WORD": "hello"}, output=subprocess.PIPE) as process:
        assert process.communicate() == (b"hello\n", b"")
    assert describe_exit(process.returncode) == "exit status 3"
