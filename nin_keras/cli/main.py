"""The entry point, which runs one command and reports a user error as a single message without a traceback."""

import gc
import glob
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from nin_keras.cli.parser import build_parser
from nin_keras.errors import NINError
from nin_keras.utils.memory import configure_memory_management

RESUME_HINTS = {
    "train": " Add --resume to continue.",
    "tune": " Run it again to continue.",
    "compare": " Run it again to continue.",
}


def run_cli() -> None:
    """Run `main` and exit. This changes process-wide memory settings, so call it only as a process's entry point."""
    configure_memory_management()
    # Pillow warns at a lower pixel count than the limit that the image rule enforces.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    exit_status = main()
    gc.freeze()
    sys.exit(exit_status)


def _expand_glob(argument: str) -> list[str]:
    """Return the paths that match `argument`, because Windows shells do not expand `*.jpg`.

    An `argument` that is an existing path, or that has no match, is returned unchanged.
    """
    if os.path.lexists(argument):
        return [argument]
    pattern = argument.replace("[", "[[]")  # match brackets literally
    return sorted(glob.glob(pattern)) or [argument]  # noqa: PTH207


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to `sys.argv[1:]`, and return the exit status."""
    options = vars(build_parser().parse_args(argv))
    command_name = options.pop("command")
    for option_name in options.keys() & {"data", "images"}:
        arguments = options[option_name] or ()
        options[option_name] = [path for argument in arguments for path in _expand_glob(argument)] or None
    from nin_keras.cli import commands
    from nin_keras.utils.console import log_message

    run_command = getattr(commands, f"run_{command_name}")
    resume_hint = RESUME_HINTS.get(command_name, "")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class and file names may contain any Unicode character
    # Raise KeyboardInterrupt on SIGTERM, so that temporary files are removed.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return run_command(**options) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit fails too
        return 1
    except (NINError, OSError) as error:
        is_disk_full = isinstance(error, OSError) and error.strerror and "space" in error.strerror
        remedy = f". Free some space.{resume_hint}" if is_disk_full else ""
        log_message(f"nin: error: {error}{remedy}")
        return 1
    except MemoryError:
        log_message(
            "nin: error: the process ran out of memory. Free some memory, raise its memory limit, or use less data."
        )
        return 1
    except ModuleNotFoundError as error:
        log_message(
            f"nin: error: this command requires {error.name}, which is not installed. The light install can only run "
            "exported files whose runtime is installed. For anything else, install nin_keras with its dependencies."
        )
        return 1
    except KeyboardInterrupt:
        print(f"\nnin: interrupted.{resume_hint}", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
