"""A controller in a process of its own: python -m tests.controller.serve DIRECTORY URL"""

import asyncio
import sys

from tests.support.controller import serve_controller


async def main():
    async with serve_controller(sys.argv[1], database=sys.argv[2]) as controller:
        print(controller.url, flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
