# `make test-bazel` builds all of this against the installed TensorFlow. See docs/guide/export.md.

package(default_visibility = ["//visibility:public"])

# The kernel ABI, and the SIMD and math headers.
cc_library(
    name = "ovl",
    hdrs = glob(["cc/ovl/**/*.h"]),
    includes = ["cc"],
    linkopts = [
        "-ldl",
        "-pthread",
    ],
)

# Registers operators as ops while a process runs.
cc_binary(
    name = "tensorflow_host.so",
    srcs = glob(["cc/hosts/tensorflow/*"]),
    copts = [
        "-O1",
        "-fvisibility=hidden",
        "-w",
    ],
    linkshared = True,
    deps = [
        ":ovl",
        "@local_config_tf//:libtensorflow_framework",
        "@local_config_tf//:tf_header_lib",
    ],
)

# Runs operators on NumPy arrays.
cc_binary(
    name = "runner.so",
    srcs = glob(["cc/hosts/numpy/*"]),
    copts = [
        "-O1",
        "-fvisibility=hidden",
    ],
    linkshared = True,
    deps = [
        ":ovl",
        "@local_config_pybind11//:pybind11",
    ],
)

# Compiles and launches CUDA kernels. It needs no CUDA to build.
cc_binary(
    name = "cuda_runner.so",
    srcs = glob(["cc/hosts/cuda/*"]),
    copts = [
        "-O1",
        "-fvisibility=hidden",
    ],
    linkshared = True,
    deps = [":ovl"],
)

# `lstm` and `lstm_grad`, built by the BUILD file that `ovl.export` writes, beside their wrapper.
genrule(
    name = "lstm_ops",
    srcs = [
        "@exported_lstm//:libovl_ops.so",
        "@exported_lstm//:ovl_ops.py",
    ],
    outs = [
        "lstm/libovl_ops.so",
        "lstm/ovl_ops.py",
    ],
    cmd = "cp $(SRCS) $(RULEDIR)/lstm",
)
