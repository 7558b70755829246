"""The `dispatch` command, which here also prints each stall of its loop, in seconds of CPU.

CPU time, because other programs on the machine would otherwise be counted. It is the whole
process's, since the loop also stalls while another thread holds the interpreter's lock.
"""

import asyncio
import time

from dispatch.cli import main as cli

BEAT = 0.002
WORTH_TELLING = 0.01


class Policy(asyncio.DefaultEventLoopPolicy):
    def new_event_loop(self) -> asyncio.AbstractEventLoop:
        def beat(wall: float, cpu: float) -> None:
            stall = min(time.monotonic() - wall, time.process_time() - cpu)
            if stall > WORTH_TELLING:
                print(stall, flush=True)
            loop.call_later(BEAT, beat, time.monotonic(), time.process_time())

        loop = super().new_event_loop()
        beat(time.monotonic(), time.process_time())
        return loop


def main() -> None:
    asyncio.set_event_loop_policy(Policy())
    cli.main()


if __name__ == "__main__":
    main()
