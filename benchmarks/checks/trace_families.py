"""Which families the planner can trace, at tiny size: python -m benchmarks.checks.trace_families [FAMILY ...]

Prints each family that gets a rough guess in place of a trace, and why.
"""

import argparse
import statistics
import tempfile
import time
import warnings

import transformers
from transformers.models.auto import modeling_auto

from shardtune.commands.plan import make_plan
from shardtune.config.options import Options
from shardtune.plan.tracer.passes import Tracer
from tests.support.families import tiny_config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--tune", default="lora")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    trace, seconds, guessed = Tracer.trace, [], 0

    def timed(tracer, run):
        started = time.process_time()
        try:
            return trace(tracer, run)
        finally:
            seconds[-1] += time.process_time() - started

    Tracer.trace = timed
    for family in arguments.families or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        seconds.append(0.0)
        with tempfile.TemporaryDirectory() as folder:
            try:
                tiny_config(family).save_pretrained(folder)
                plan = make_plan(Options(model=folder, max_length=32, tune=arguments.tune).resolved())
            except Exception as error:
                print(f"{family}: not planned ({type(error).__name__}: {str(error)[:100]})", flush=True)
                seconds.pop()
                continue
        if failure := plan.estimator.inventory.activations.failure:
            guessed += 1
            print(f"{family}: {failure[:150]}", flush=True)
    print(
        f"{len(seconds) - guessed} of {len(seconds)} planned families were traced, in {statistics.median(seconds):.2f} "
        f"CPU-seconds at the median and {max(seconds):.2f} at most"
    )


if __name__ == "__main__":
    main()
