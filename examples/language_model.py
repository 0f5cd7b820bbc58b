"""Trains a character language model whose LSTM runs as generated ops."""

from __future__ import annotations

import argparse
import math
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

import ovl_tf.layers

Ids = NDArray[np.int32]

EMBEDDING_SIZE = 32
VALIDATION_SHARE = 20  # one part in this many is held out
MAX_VALIDATION_WINDOWS = 512


def build_model(vocabulary_size: int, recurrent: keras.Layer) -> keras.Model:
    """Gives the logits of the next character at each position."""
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(vocabulary_size, EMBEDDING_SIZE),
            recurrent,
            keras.layers.Dense(vocabulary_size),
        ]
    )


def make_lstm(kind: str, units: int) -> keras.Layer:
    if kind == "paired":  # Keras's loop, around the ops of stdops.lstm and stdops.lstm_grad
        return keras.layers.RNN(ovl_tf.layers.LSTMCell(units), return_sequences=True)
    layers = keras.layers if kind == "keras" else ovl_tf.layers
    return layers.LSTM(units, return_sequences=True)


class StepTimer(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def compile_model(model: keras.Model, learning_rate: float, steps: int) -> None:
    schedule = keras.optimizers.schedules.CosineDecay(learning_rate, steps, alpha=0.05)
    model.compile(
        keras.optimizers.Adam(schedule, global_clipnorm=1.0),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        jit_compile=False,
    )


def encode(text: str) -> tuple[list[str], Ids]:
    """The distinct characters, and the text as indices into them."""
    vocabulary = sorted(set(text))
    index_of = {character: index for index, character in enumerate(vocabulary)}
    return vocabulary, np.fromiter(map(index_of.get, text), np.int32, len(text))


def windows(ids: Ids, starts: NDArray[np.int64], length: int) -> tuple[Ids, Ids]:
    """Stretches of text, and the same stretches one character later."""
    positions = starts[:, None] + np.arange(length)
    return ids[positions], ids[positions + 1]


def random_batches(
    ids: Ids, batch_size: int, length: int, rng: np.random.Generator
) -> Iterator[tuple[Ids, Ids]]:
    while True:
        yield windows(ids, rng.integers(len(ids) - length, size=batch_size), length)


def make_sampler(
    model: keras.Model, temperature: float, rng: np.random.Generator
) -> Callable[[Ids, int], list[int]]:
    """Gives a function that continues a prompt, one character at a time."""
    embedding, recurrent, dense = model.layers

    @tf.function
    def step(ids: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        output, states = recurrent.cell(embedding(ids), states)
        return dense(output)[0], states

    def sample(prompt: Ids, count: int) -> list[int]:
        ids, states = prompt.tolist(), recurrent.cell.get_initial_state(batch_size=1)
        for position in range(len(prompt) + count - 1):
            logits, states = step(tf.constant([ids[position]]), states)
            if position == len(ids) - 1:
                ids.append(int(np.argmax(logits + temperature * rng.gumbel(size=logits.shape))))
        return ids

    return sample


def at_least(minimum: float, kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not minimum <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return kind(text)

    number.__name__ = kind.__name__  # argparse names the type in its errors
    return number


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help topics")
    parser.add_argument("--encoding", default="utf-8-sig", help="of FILE (default: UTF-8)")
    parser.add_argument(
        "--cell",
        choices=["fused", "paired"],
        default="fused",
        help="fused: one op for the whole sequence (default); paired: one op for each step",
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="also train keras.layers.LSTM, from the same weights and batches",
    )
    for flag, kind, default, meaning in [
        ("--epochs", at_least(1), 5, "rounds of training, each with a validation and a sample"),
        ("--steps", at_least(1), 350, "batches in an epoch"),
        ("--batch-size", at_least(1), 32, "sequences in a batch"),
        ("--length", at_least(1), 64, "characters in a sequence"),
        ("--units", at_least(1), 128, "width of the LSTM"),
        ("--learning-rate", at_least(0, float), 0.01, "at the start; it then decays"),
        ("--sample-length", at_least(0), 200, "characters to sample after each epoch"),
        ("--temperature", at_least(0, float), 0.7, "0 always samples the likeliest character"),
        ("--seed", at_least(0), 0, "for the weights, the batches and the samples"),
    ]:
        parser.add_argument(
            flag, type=kind, default=default, help=f"{meaning} (default: {default})"
        )
    return parser


def help_topics() -> str:
    """Without tables and runs of spaces, in which a sample gets stuck."""
    text = re.sub(r"(?m)^ *(\|.*\||\+[-=+]+)\n", "", "\n".join(topics.values()))
    return re.sub(" +", " ", text)


def read_text(path: Path | None, encoding: str, length: int) -> str:
    """Raises ValueError, with a message for the user, if there is no text to train on."""
    try:
        text = help_topics() if path is None else path.read_text(encoding)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"cannot decode {path}: {error}. Give its --encoding.") from None
    name, needed = path or "the default text", 2 * (length + 1)
    if "\0" in text:
        raise ValueError(f"{name} holds NUL characters. If it is text, give its --encoding.")
    if not text.strip():
        raise ValueError(f"{name} is empty")
    if len(text) < needed:
        raise ValueError(
            f"{name} is too short: it has {len(text)} characters, and --length {length} needs "
            f"{needed}, for one training and one validation sequence"
        )
    return text


def train(
    kind: str, options: argparse.Namespace, vocabulary: list[str], training: Ids, validation: Ids
) -> tuple[float, float]:
    """Gives the last validation loss, and the median seconds per step."""
    length = options.length
    validation_starts = np.arange(0, len(validation) - length, length)[:MAX_VALIDATION_WINDOWS]
    rng = np.random.default_rng(options.seed)
    keras.utils.set_random_seed(int(rng.integers(2**31)))
    model = build_model(len(vocabulary), make_lstm(kind, options.units))
    compile_model(model, options.learning_rate, options.epochs * options.steps)
    # Keras fetches batches on another thread, so they get a generator of their own.
    sample = make_sampler(model, options.temperature, np.random.default_rng(rng.integers(2**31)))
    sample(validation[:1], 1)  # a first run compiles here, and not under the progress bar

    def print_sample(epoch: int, logs: dict[str, float]) -> None:
        sampled = sample(validation[:16], options.sample_length)
        print("\n" + "".join(vocabulary[index] for index in sampled) + "\n")

    timer = StepTimer()
    history = model.fit(
        random_batches(training, options.batch_size, length, rng),
        epochs=options.epochs,
        steps_per_epoch=options.steps,
        validation_data=windows(validation, validation_starts, length),
        validation_batch_size=options.batch_size,
        # In this order, so that a sample does not break into the progress bar.
        callbacks=[
            timer,
            keras.callbacks.ProgbarLogger(),
            keras.callbacks.LambdaCallback(on_epoch_end=print_sample),
        ],
        shuffle=False,
        verbose=1 if sys.stdout.isatty() else 2,
    )
    return history.history["val_loss"][-1], statistics.median(timer.seconds)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    length = options.length
    try:
        vocabulary, ids = encode(read_text(options.text, options.encoding, length))
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    training, validation = np.split(ids, [-max(len(ids) // VALIDATION_SHARE, length + 1)])
    print(
        f"{len(training):,} characters to train on and {len(validation):,} to validate on, "
        f"{len(vocabulary)} distinct. Guessing gives a loss of {math.log(len(vocabulary)):.2f}."
    )

    loss, seconds = train(options.cell, options, vocabulary, training, validation)
    if options.compare:
        print("The same with keras.layers.LSTM:")
        keras_loss, keras_seconds = train("keras", options, vocabulary, training, validation)
        print(f"keras.layers.LSTM: {keras_seconds * 1e3:.1f} ms a step, loss {keras_loss:.3f}")
        ratio = f"{keras_seconds / seconds:.1f} times as fast"
        print(f"ovl_tf:            {seconds * 1e3:.1f} ms a step, loss {loss:.3f} ({ratio})")
    print(f"Validation loss: {loss:.3f} nats per character.")


if __name__ == "__main__":
    main()
