"""The command line's output and exit codes. Nothing heavy is imported until a command runs."""

import json
import os
import sys
import warnings
from collections.abc import Sequence

from fastrbm.cli.options import build_parser
from fastrbm.cli.report import as_text


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    try:
        from fastrbm.cli import commands

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"fastrbm: warning: {message}", file=sys.stderr)
            report = getattr(commands, options.command)(options)
        if report and options.json:
            print(json.dumps(report))
        elif report:
            print(as_text(report))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, FloatingPointError, ImportError) as error:
        print(f"fastrbm: error: {error}", file=sys.stderr)
        if options.json:
            print(json.dumps({"error": str(error)}))
        return 1
    return 1 if report.get("faults") else 0
