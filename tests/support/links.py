"""Another name for a file, on any system."""

import shutil
import sys


def link(path, target):
    """Returns `path`. On Windows a symbolic link needs a privilege, so it is a hard one."""
    if sys.platform != "win32":
        path.symlink_to(target)
    elif path.absolute().drive == target.absolute().drive:
        path.hardlink_to(target)
    else:
        shutil.copyfile(target, path)
    return path
