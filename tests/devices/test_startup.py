"""Each test needs a fresh process, because `tl.configure_process` cannot be undone."""

import json
import os
import platform
import subprocess
import sys

# It runs the code in its first argument, and prints which parts of the process that changed.
PROBE = """
import ctypes, json, logging, sys
import absl.logging
from jax._src import compilation_cache

mallopt_calls = []

class RecordingLibrary(ctypes.CDLL):
    def mallopt(self, *arguments):
        mallopt_calls.append(arguments)

ctypes.CDLL = RecordingLibrary

def logger_state(name):
    logger = logging.getLogger(name)
    return logger.level, list(logger.filters), list(logger.handlers)

def state():
    loggers = ("absl", "asyncio", "matplotlib.font_manager")
    return {
        "malloc": len(mallopt_calls),
        "cache class": compilation_cache.LRUCache,
        "unraisablehook": sys.unraisablehook,
        **{name: logger_state(name) for name in loggers},
    }

before = state()
exec(sys.argv[1])
print(json.dumps([name for name, value in state().items() if value != before[name]]))
"""


def run(code):
    """Returns the names of what `code` changed, and what it printed to standard error."""
    done = subprocess.run(
        [sys.executable, "-c", PROBE, code],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return set(json.loads(done.stdout.splitlines()[-1])), done.stderr


def test_loading_and_training_leave_the_process_as_it_was_and_print_no_warning(folder, tmp_path):
    changed, errors = run(f"""
import tunix_like as tl

for steps in (1, 2):  # the second run resumes
    config = tl.TrainingConfig(
        output_dir={str(tmp_path)!r}, max_steps=steps, batch_size=1, progress=False
    )
    loaded = tl.load({str(folder)!r}, mesh={{"fsdp": 1}})
    tl.SFTLearner(*loaded, training_config=config).train([{{"text": "Hello"}}])
""")
    assert (tmp_path / "checkpoints/2").is_dir()
    assert changed == set()
    # XLA's own lines, such as its notes on the CPU's features, start with a letter and a date.
    assert [line for line in errors.splitlines() if not line[1:5].isdigit()] == []


def test_the_command_line_configures_the_process(folder, tmp_path):
    arguments = ["export", "--model", str(folder), "--output_dir", str(tmp_path / "model")]
    changed, _ = run(f"from tunix_like.cli.main import main; main({arguments!r})")
    expected = {"cache class", "unraisablehook", "absl", "asyncio"}
    if platform.libc_ver()[0] == "glibc":
        expected.add("malloc")
    assert changed == expected


def test_configure_process_does_not_start_jax_so_hosts_can_still_join():
    changed, _ = run("""
import tunix_like as tl
from jax._src import xla_bridge

tl.configure_process()
assert not xla_bridge.backends_are_initialized()
""")
    assert "cache class" in changed
