"""The hook before a fork, under a stand-in for each kind of OpenMP library."""

import os
import shutil
import subprocess
import sys

import pytest

from sparta_tune.backends.cpu import fork

PAUSE = '#include <unistd.h>\nint omp_pause_resource_all(int kind) { return write(1, "paused", 6) < 0; }\n'
KMP = "int kmp_get_blocktime(void) { return 200; }\n"
SCRIPT = """
import os, runpy, sys
runpy.run_path(sys.argv[1])["release_threads_before_each_fork"]()
os.waitpid(os.fork() or os._exit(0), 0)
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
@pytest.mark.parametrize(
    ("source", "expected"), [(PAUSE, b"paused"), (PAUSE + KMP, b"")], ids=["gnu", "intel"]
)
def test_only_gnus_openmp_is_paused(source, expected, tmp_path):
    library = tmp_path / "libomp.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-xc", "-"], input=source.encode(), check=True)
    env = os.environ | {"LD_PRELOAD": str(library)}
    assert subprocess.check_output([sys.executable, "-c", SCRIPT, fork.__file__], env=env) == expected
