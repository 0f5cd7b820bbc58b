"""Runs the CPU benchmarks: all of them, or those named. Keep the machine otherwise idle."""

import argparse
import importlib
import os

from ovl_tf.runtime import cpu

NAMES = ("cell", "latency", "gradients", "examples", "recurrent", "scaling")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark is called {unknown.pop()}; there are {', '.join(NAMES)}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    version = importlib.import_module("tensorflow").__version__
    bits = cpu.instruction_set().vector_bits
    print(f"{cpu.this_cpu().model}, {cpu.thread_count()} threads, {bits}-bit vectors")
    print(f"TensorFlow {version}")
    for name in names:
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n{module.__doc__}")
        module.main()


if __name__ == "__main__":
    main()
