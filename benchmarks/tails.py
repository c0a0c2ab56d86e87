"""The floor for listing a store: tails.py FOLDER"""

import os
import sys


def read_tails(folder):
    for name in (each for each in os.listdir(folder) if each.endswith(".jsonl")):
        descriptor = os.open(f"{folder}/{name}", os.O_RDONLY)
        os.pread(descriptor, 4096, max(0, os.fstat(descriptor).st_size - 4096))
        os.close(descriptor)


if __name__ == "__main__":
    read_tails(sys.argv[1])
