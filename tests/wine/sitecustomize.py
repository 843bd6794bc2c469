"""Windows' Python runs this as it starts. It hides what Wine 8 only pretends to have."""

import _socket
import _winapi
import errno
import os
import sys

# These end the process. `platform` and `shutil` can do without them.
sys.modules["_wmi"] = None
del _winapi.CopyFile2

# Wine refuses these options, which the `anthropic` package sets wherever they are named.
for option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"):
    vars(_socket).pop(option, None)


def _refuse_link(*_, **__):
    """As Windows does by default. Wine reports success and makes nothing."""
    raise OSError(errno.EINVAL, "A required privilege is not held by the client", None, 1314)


os.symlink = _refuse_link
