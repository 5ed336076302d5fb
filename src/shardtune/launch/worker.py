"""One of the ranks that `launch` starts. It reports to the launcher through files in a private folder."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from shardtune.errors import RunError, UserError
from shardtune.parallel.cluster import report_failure
from shardtune.parallel.ranks import leave_ranks
from shardtune.parallel.restart import allow_restart

_ABORT_SECONDS = 15


def run_rank(folder: Path, launcher: int, call: Callable[[], Any], handlers: dict[int, Any]) -> NoReturn:
    """Run `call` as one rank, and exit. Leave `result-RANK` in the folder, or `failure` if it is the first to fail."""
    from torch.multiprocessing import _prctl_pr_set_pdeathsig  # type: ignore[attr-defined]

    _prctl_pr_set_pdeathsig(signal.SIGKILL)
    if os.getppid() != launcher:
        os._exit(1)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    allow_restart("shardtune.launch.worker", str(folder), str(launcher))
    status = 1
    try:
        result = call()
        leave_ranks()
        _report(folder / f"result-{os.environ['LOCAL_RANK']}", result)
        status = 0
    except (UserError, KeyboardInterrupt, SystemExit) as error:
        _report(folder / "failure", error)
    except BaseException:
        _report(folder / "failure", RunError(f"rank {os.environ['RANK']} failed:\n{traceback.format_exc().rstrip()}"))
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        # An orderly exit would wait for collectives that a failed rank will never join.
        os._exit(status)


def abort(error: UserError, tidy_up: Callable[[], None] = lambda: None) -> NoReturn:
    """End this rank as raising `error` would, from any thread, even if tidying up or printing hangs."""
    last_resort = threading.Timer(_ABORT_SECONDS, os._exit, [error.exit_status])
    last_resort.daemon = True
    last_resort.start()
    with contextlib.suppress(UserError):
        tidy_up()
    if "SHARDTUNE_LAUNCH" in os.environ:
        _report(Path(os.environ["SHARDTUNE_LAUNCH"], "failure"), error)
    else:
        report_failure(str(error), error.exit_status)
    os._exit(error.exit_status)


def _report(path: Path, value: Any) -> None:
    """Leave `value` in `path` for the launcher, unless that exists. A link, unlike a rename, lets the first win."""
    draft = path.with_name(f"draft-{threading.get_native_id()}")
    draft.write_bytes(pickle.dumps(value))
    with contextlib.suppress(FileExistsError):
        path.hardlink_to(draft)


if __name__ == "__main__":
    shared = Path(sys.argv[1])
    run_rank(shared, int(sys.argv[2]), lambda: pickle.loads((shared / "call").read_bytes())(), {})
