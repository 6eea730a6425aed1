"""The C compiler of `.ci/platforms`'s Windows Python: Linux's MinGW-w64, with Windows's paths.

Wine starts a Linux program but cannot wait for it, so the status comes back in a file.
"""

import _winapi
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# With the Universal C Runtime, which Visual Studio's programs share with Python.
COMPILER = "/usr/bin/x86_64-w64-mingw32-gcc", "-D_UCRT", "-nodefaultlibs"
LIBRARIES = "-lmingw32", "-lgcc", "-lmingwex", "-lucrt", "-lkernel32"


def on_linux(word):
    if not (found := re.fullmatch(r"(-[IL])?([A-Za-z]:)(\\.*)", str(word))):
        return word
    drive = f"{os.environ['WINEPREFIX']}/dosdevices/{found[2].lower()}"
    return (found[1] or "") + drive + found[3].replace("\\", "/")


def main():
    searched = [
        option + folder
        for option, name in (("-I", "CPATH"), ("-L", "LIBRARY_PATH"))
        for folder in filter(None, os.environ.get(name, "").split(";"))
    ]
    command = shlex.join(map(on_linux, [*COMPILER, *searched, *sys.argv[1:], *LIBRARIES]))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        here, there = (shlex.quote(on_linux(each)) for each in (Path.cwd(), folder))
        script = (
            f"cd {here} && env -i PATH=/usr/bin:/bin {command} 2> {there}/said; "
            f"echo $? > {there}/partial; /bin/mv {there}/partial {there}/status"
        )
        line = subprocess.list2cmdline([r"Z:\bin\sh", "-c", script])
        _winapi.CreateProcess(r"Z:\bin\sh", line, None, None, False, 0, None, None, None)
        while not (status := Path(folder, "status")).exists():
            time.sleep(0.2)
        sys.stderr.buffer.write(Path(folder, "said").read_bytes())
        return int(status.read_bytes())


if __name__ == "__main__":
    sys.exit(main())
