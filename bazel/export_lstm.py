"""Writes what `ovl.export` writes for the LSTM ops, less the library, which Bazel is to build."""

import sys
from pathlib import Path

import tensorflow as tf

import ovl_tf as ovl
from ovl_tf.hosts.tensorflow.export.folder import adding_files
from ovl_tf.hosts.tensorflow.export.write import source_files


def main(directory: Path) -> None:
    matrix = tf.TensorSpec([None, None], tf.float32)
    with adding_files(directory) as add:
        for name, text in source_files(ovl.stdops.lstm(matrix, matrix, forget_bias=1.0)).items():
            add(name, text.encode())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
