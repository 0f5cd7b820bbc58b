"""The handler that runs an op for XLA on a GPU."""

from support.processes import run_python


def test_it_uses_the_stream_and_the_memory_of_xla():
    code = "from support.cuda.xla_handler_scenario import main; main()"
    stdout = run_python(code, CUDA_VISIBLE_DEVICES="")
    assert stdout.endswith("done\n")
