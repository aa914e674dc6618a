import json
import os
import platform
import subprocess
import sys

import pytest

SHOW = """
import json, os, sys
from durax.cli.huge_pages import restart_with_huge_pages
restart_with_huge_pages()
print(json.dumps([os.getpid(), sys.argv[1:], os.environ["GLIBC_TUNABLES"]]))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "glibc.malloc.hugetlb=1"),
        ("glibc.malloc.arena_max=4", "glibc.malloc.arena_max=4:glibc.malloc.hugetlb=1"),
        ("glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0"),
    ],
)
def test_the_restart_keeps_the_process_its_arguments_and_the_users_choice(before, after):
    arguments = ["prompt=a 'b' $c", "-X"]
    command, variables = [sys.executable, "-c", SHOW, *arguments], {"GLIBC_TUNABLES": before}
    process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE)
    assert json.loads(process.communicate(timeout=60)[0]) == [process.pid, arguments, after]


def test_nothing_slow_is_imported_before_the_restart():
    program = "import sys, durax.cli.main; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "durax.cli.huge_pages" in modules
    assert not modules & {"durax.config", "pydantic", "numpy", "jax"}
