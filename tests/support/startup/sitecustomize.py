"""Python runs this at its start when this folder is on its path, which is how the tests reach into new processes."""

import os

if os.environ.get("STAND_IN_VALUES"):
    from tests.support.stand_in import values

    values.switch_on()

if "WORLD_SIZE" in os.environ:
    from tests.support import lockstep

    lockstep.install()

# A test's own change to the program, such as a fault to recover from.
exec(os.environ.get("SHARDTUNE_TEST_PATCH", ""), {})
