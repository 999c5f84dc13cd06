"""dshost-tune: searches the options of a dshost run."""

import importlib.util
import os
import sys
import traceback

from dshost.tune.errors import FAILED, QUIT, SearchError, UsageError
from dshost.tune.options import parse_options, without_storage
from dshost.tune.storage import VARIABLE, StorageUrl


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"this needs {module}; install it with: pip install 'dshost[{extra}]'")


def restart_without_password(url: StorageUrl) -> None:
    """Anybody can read a command line, and Ray copies it to its logs."""
    python = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    words = [sys.executable, *python, *without_storage(sys.argv[1:])]
    os.execve(sys.executable, words, os.environ | {VARIABLE: url.text})


def main() -> int:
    # Taken out, so that no trial and no Ray worker inherits it.
    url = StorageUrl(os.environ.pop(VARIABLE, ""))
    try:
        options = parse_options(sys.argv[1:])
        url = StorageUrl(options.storage or url.text)
        if options.backend == "ray":
            require("ray", "ray")
        require("optuna", "tune")
        if url.text and url.is_ambiguous:
            raise UsageError(
                "--storage needs a URL such as postgresql://user:password@host/database, "
                "with any @ in the password written as %40"
            )
        if options.storage and url.passwords and options.arguments:
            restart_without_password(url)

        from dshost.tune.driver import drive

        return drive(options, url if url.text else None)
    except KeyboardInterrupt:
        return QUIT
    except SearchError as error:
        message, status = str(error), error.status
    except OSError as error:
        message, status = str(error), FAILED
    except Exception:  # A database driver's own words may quote the password.
        message, status = traceback.format_exc(), FAILED
    print(f"dshost-tune: error: {url.hide_in(message)}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
