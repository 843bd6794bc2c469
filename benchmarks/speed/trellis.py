"""The trellis code on Gaussian rows: its squared error, and one core's time to encode them."""

import argparse
import time

import numpy as np

from hotcold.rows import trellis


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--weights", type=int, default=1 << 21, help="in each measurement")
    options = parser.parse_args()
    encoder, random = trellis.Encoder(threads=1), np.random.default_rng(0)
    print("| Bits | Row length | Squared error | ns a weight |\n|---|---|---|---|")
    for bits in sorted(trellis.BITS):
        for length in options.lengths:
            values = random.standard_normal((options.weights // length, length), np.float32)
            seconds = []
            for _ in range(5):
                start = time.thread_time()
                data, scales = encoder.encode(values, bits)
                seconds.append(time.thread_time() - start)
            error = np.mean((trellis.levels(data, bits, length) * scales[:, None] - values) ** 2)
            nanoseconds = 1e9 * np.median(seconds) / values.size
            print(f"| {bits} | {length} | {error:.5f} | {nanoseconds:.1f} |", flush=True)
