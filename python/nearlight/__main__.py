"""The `nearlight` command, which is a native program beside the library."""

import os
import signal
import sys
from typing import NoReturn

from nearlight._library import library_path


def main() -> NoReturn:
    try:
        program = library_path().parent.parent / "bin" / "nearlight"
        # Python ignores these, and the program would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        # Solutions and references in Python run where this package does.
        os.environ.setdefault("NEARLIGHT_PYTHON", sys.executable)
        os.execv(program, [str(program), *sys.argv[1:]])
    except ImportError as error:
        print(f"nearlight: {error}", file=sys.stderr)
    except OSError as error:
        print(f"nearlight: cannot start {program}: {error.strerror}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main()
