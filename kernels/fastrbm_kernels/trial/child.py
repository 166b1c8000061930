"""One entrant's process. A bad address or a hang takes the CUDA context with it, so it must not be the user's.

It reads a pickled entrant, and answers with a line after building it and an outcome after checking it. Then it waits
for its turn on the card, which is any further byte, and answers with its timing.
"""

import faulthandler
import os
import pickle
import sys

import torch

from fastrbm_kernels.trial.entrant import Outcome, Status

BUILT = "built"


def main() -> None:
    # Whatever a compiler prints must stay out of the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # Should the parent be killed, a hung kernel must not hold the card for ever.
    faulthandler.dump_traceback_later(float(sys.argv[1]), exit=True)
    try:
        device, threads, entrant = pickle.load(sys.stdin.buffer)
        torch.set_num_threads(threads)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        entrant.build()
        pickle.dump(BUILT, answers)
        entrant.check()
        torch.cuda.empty_cache()
        pickle.dump(Outcome(Status.PASSED), answers)
        if sys.stdin.buffer.read(1):
            pickle.dump(Outcome(Status.PASSED, timing=entrant.time()), answers)
    except Exception as error:
        pickle.dump(Outcome.of_error(error), answers)


if __name__ == "__main__":
    main()
