"""The demo's containers. Each does real work, and pauses so that there is time to watch."""

from typing import Any

LIMIT = 1_000_000
SHARDS = 48
NUMBERS, RESULT = "numbers.txt", "primes.txt"

SPLIT = f"mkdir parts; awk '{{print > (\"parts/\" int(NR / 2) % {SHARDS})}}' {NUMBERS}"
COUNT = "factor < part | awk 'NF == 2' | wc -l > count; sleep 3"
TOTAL = f"cat counts/*/count | awk '{{n += $1}} END {{print n, \"primes\"}}' > {RESULT}"
COMPRESS = "gzip -6 < numbers | wc -c; sleep 4"
TRAIN = 'echo "on GPU $CUDA_VISIBLE_DEVICES: $(seq 1 2000000 | sha512sum | cut -c -16)"; sleep 6'
VERIFY = "echo not an archive > input.gz; sleep 1; gzip -t input.gz"

MEANT_TO_FAIL = "verify"


def _step(name: str, batch: str, script: str, **fields: Any) -> dict[str, Any]:
    return {"name": name, "batch": batch, "command": ["sh", "-c", script], **fields}


def records(numbers: str) -> list[dict[str, Any]]:
    """`numbers` is the path of the input. The last has the result."""
    return [
        _step("train", "train", TRAIN, array="1-4", vcpus=2, ram="8GiB", gpus=1, priority=900),
        _step("verify", MEANT_TO_FAIL, VERIFY, priority=700),
        _step(
            "compress",
            "compress",
            COMPRESS,
            array="1-12",
            input=f"numbers={numbers}",
            vcpus=4,
            ram="6GiB",
            priority=600,
        ),
        _step(
            "split", "primes", SPLIT, input=f"{NUMBERS}={numbers}", output="parts/", priority=800
        ),
        _step(
            "count",
            "primes",
            COUNT,
            array=f"0-{SHARDS - 1}",
            input="part=from:split/parts/{index}",
            output="count",
            ram="1GiB",
        ),
        _step("total", "primes", TOTAL, input="counts/=from:count/count", output=RESULT),
    ]
