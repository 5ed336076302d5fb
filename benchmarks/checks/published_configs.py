"""Shrink published configs, train each on two ranks in its own format, and compare with Transformers + PEFT.

    python -m benchmarks.checks.published_configs FOLDER [NAME ...]

FOLDER holds one folder with a config.json for each model.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import transformers

from tests.support.commands import run_ranks
from tests.support.first_step import assert_same_step, first_steps, load_reference, reference_step
from tests.support.formats.published import shrunk_model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    names = arguments.names or sorted(path.parent.name for path in arguments.folder.glob("*/config.json"))
    failures, folders = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            try:
                folders[name] = shrunk_model(arguments.folder / name, Path(scratch, name))
            except Exception as error:
                failures[name] = f"not built: {type(error).__name__}: {error}"
        cases = [{"model": model, "output": model.with_name("out")} for model, _ in folders.values()]
        for (name, (_, dense)), step in zip(folders.items(), run_ranks(2, first_steps, cases)[0], strict=True):
            try:
                assert "error" not in step, step["error"]
                expected = reference_step(load_reference(dense, dense.with_name("out")))
                assert_same_step(step, expected)
                print(f"{name}: the loss differs by {abs(step['loss'] - expected['loss']):.1e}", flush=True)
            except Exception as error:
                failures[name] = f"{type(error).__name__}: {error}"
    for name, failure in failures.items():
        print(f"{name}: {failure}")
    print(f"{len(names) - len(failures)} of {len(names)} agree within 1e-4")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
